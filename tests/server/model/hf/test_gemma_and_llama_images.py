"""Gemma 3, Gemma 4 and Llama 4 answer about images as transformers does."""

import contextlib
import dataclasses
import functools
import pickle

import grpc
import pytest
import torch

from tests.support.answers import ask_together
from tests.support.oracle import TOLERANCE
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.zoo_checks import Prompt, Reference, check_every_way
from tests.support.zoo_gemma import IMAGE, KINDS, Seer

pytestmark = pytest.mark.thorough

TALL, WIDE, SMALL = picture(0, (50, 30)), picture(1, (20, 70)), picture(2, (9, 11))
RELATIVES = ("gemma3_capped", "gemma4_unified")  # Only their masks and patches differ.
TWO = "Compare\n{}{}\n\nboth of these, please."


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(name):
            seer = Seer(name, tmp_path_factory.mktemp(name))
            seer.reference = Reference(seer.folder)
            seer.server = servers.enter_context(serve(seer.folder, page_size=4))
            return seer

        yield start


@pytest.fixture(params=KINDS)
def seer(seers, request):
    return seers(request.param)


def check(seer, prompt, **fields):
    (answer,) = ask_together(seer.server, [prompt.request(4, **fields)])
    seer.reference.check(prompt, answer)
    return answer


def tensor_data(values):
    data = values.contiguous().view(torch.uint8).numpy().tobytes()
    return {"data": data, "shape": values.shape, "dtype": str(values.dtype).removeprefix("torch.")}


def preprocessed(prompt, **changed):
    """The prompt as a gateway sends it. A tensor that is changed to None is left out."""
    given = {name: each for name, each in prompt.tensors.items() if "token_type" not in name}
    tensors = {k: tensor_data(each) for k, each in (given | changed).items() if each is not None}
    inputs = {"pixel_values": tensors.pop("pixel_values"), "model_specific_tensors": tensors}
    return Prompt(prompt.ids, prompt.tensors, {"mm_inputs": inputs})


def distance(seer, prompt, tensors):
    other = dataclasses.replace(prompt, tensors=tensors)
    return (seer.reference.logprobs(prompt) - seer.reference.logprobs(other))[-1].abs().max()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in RELATIVES)) for x in KINDS]
)
def test_images_match_transformers_however_they_are_computed(seers, name):
    seer = seers(name)
    prompts = [seer.prompt(TWO, TALL, WIDE), seer.prompt("Only text"), seer.prompt("{}?", SMALL)]
    check_every_way(seer.folder, prompts, seer.reference)


def test_the_reference_shows_another_image_and_causal_attention(seers):
    for name in KINDS:
        seer = seers(name)
        prompt = seer.prompt("See {} here", TALL)
        other = seer.prompt("See {} here", picture(3, (50, 30)))
        assert distance(seer, prompt, other.tensors) > 20 * TOLERANCE
        causal = {key: each for key, each in prompt.tensors.items() if "token_type" not in key}
        is_two_way = distance(seer, prompt, causal) > 20 * TOLERANCE
        assert is_two_way == (name not in ("gemma4_small", "llama4"))


def test_images_after_cached_prefixes_of_other_lengths_share_a_pass(seer):
    texts = ["A prefix that is longer than the window.", "Brief on"]
    ask_together(seer.server, [seer.prompt(text + "!").request(1) for text in texts])
    prompts = [seer.prompt(text + "{} So", TALL) for text in texts]
    answers = ask_together(seer.server, [prompt.request(2) for prompt in prompts])
    assert [answer.cached_tokens for answer in answers] == [40, 8]
    for prompt, answer in zip(prompts, answers, strict=True):
        seer.reference.check(prompt, answer)


def test_a_prompt_is_scored_from_within_an_image(seer):
    prompt = seer.prompt("Score {} all of this", WIDE)
    check(seer, prompt)
    assert check(seer, prompt, logprob_start_len=prompt.ids.index(IMAGE) + 9).prompt_logprobs


def test_files_may_come_with_the_ids_that_a_processor_has_expanded(seer):
    prompt = seer.prompt(TWO, TALL, WIDE)
    check(seer, dataclasses.replace(prompt, sent=None))
    prompt.ids.remove(IMAGE)
    with pytest.raises(grpc.RpcError, match=r"mm_inputs\.image_data: .* runs that do not match"):
        check(seer, dataclasses.replace(prompt, sent=None))


def test_a_family_can_be_sent_to_the_process_that_decodes_large_files(seers):
    for seer in map(seers, ("gemma3", "gemma4_small", "llama4")):
        family = seer.server.deployment.capabilities.images.family
        ids, tensors = pickle.loads(pickle.dumps(family)).process(TALL)
        expected = seer.prompt("{}", TALL)
        assert list(ids) == expected.ids
        assert torch.equal(tensors["pixel_values"].float(), expected.tensors["pixel_values"])


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gemma3", {"num_crops": [0, 0], "num_patches": [1, 1]}),
        ("gemma4_large", {"num_soft_tokens_per_image": [60, 60]}),
        ("gemma4_unified", {"num_soft_tokens_per_image": [60, 60]}),
        ("llama4", {"aspect_ratios": [[2, 2], [1, 3]], "patches_per_image": [5, 4]}),
    ],
)
def test_a_gateways_tensors_are_taken_if_their_counts_are_right(seers, name, counts):
    seer, counts = seers(name), {key: torch.tensor(each) for key, each in counts.items()}
    prompt = seer.prompt(TWO, TALL, WIDE)
    check(seer, preprocessed(prompt))
    check(seer, preprocessed(prompt, **counts))
    for key, each in counts.items():
        with pytest.raises(grpc.RpcError, match=f"model_specific_tensors: {key} stands for"):
            check(seer, preprocessed(prompt, **{key: each + 1}))
    with pytest.raises(grpc.RpcError, match=r"mm_inputs\.pixel_values: the shape must be"):
        check(seer, preprocessed(prompt, pixel_values=prompt.tensors["pixel_values"][..., :-1]))


def test_gemma_4_takes_vllms_name_and_another_image_token(seers):
    seer = seers("gemma4_small")
    prompt = seer.prompt("See {}", TALL)
    positions = prompt.tensors["image_position_ids"]
    prompt = preprocessed(prompt, image_position_ids=None, pixel_position_ids=positions)
    prompt.fields["mm_inputs"]["im_token_id"] = 7
    check(seer, dataclasses.replace(prompt, sent=[7 if x == IMAGE else x for x in prompt.ids]))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda _: None, "this model needs either image_position_ids or"),
        (lambda xy: xy[:, 1:], "image_position_ids must hold integers in the shape"),
        (torch.Tensor.float, "image_position_ids must hold integers in the shape"),
        (lambda xy: xy.flip(1), "image_position_ids of image 0 must list whole squares of 3 by 3"),
        (lambda xy: xy * 2**40, "image_position_ids of image 0 must list whole squares"),
    ],
)
def test_gemma_4_refuses_positions_that_are_no_grid(seers, change, problem):
    seer = seers("gemma4_large")
    prompt = seer.prompt("{}", TALL)
    positions = change(prompt.tensors["image_position_ids"])
    with pytest.raises(grpc.RpcError, match=f"mm_inputs.model_specific_tensors: {problem}"):
        check(seer, preprocessed(prompt, image_position_ids=positions))


@pytest.mark.parametrize(
    ("rows", "problem"), [(28, "the images fill 1120"), (29, "image 0 fills over 1120 tokens")]
)
def test_gemma_4_takes_no_larger_image_than_its_processor_can_make(seers, rows, problem):
    positions = torch.cartesian_prod(torch.arange(rows * 3), torch.arange(120)).flip(1)
    tensors = {"pixel_values": torch.zeros(len(positions), 12), "image_position_ids": positions}
    with pytest.raises(grpc.RpcError, match=f"mm_inputs.pixel_values: .*{problem}"):
        check(seers("gemma4_large"), preprocessed(Prompt([IMAGE], tensors)))


def test_gemma_4_reads_a_stray_mark_as_padding_and_refuses_what_it_cannot_serve(seers):
    seer = seers("gemma4_small")
    prompt = seer.prompt("No <|audio|> and no {}")
    check(seer, prompt)
    for kind in ("audio", "video"):
        with pytest.raises(grpc.RpcError, match=f"mm_inputs.{kind}_data: .* no {kind} input"):
            check(seer, prompt, mm_inputs={f"{kind}_data": [b"x"]})
    with pytest.raises(grpc.RpcError, match="input_embeds: the model's layers each look up"):
        check(seer, Prompt([1]), input_embeds=[0.5] * 64)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_large"])
def test_images_that_see_both_ways_may_not_run_together(seers, name):
    # They would make one span, whose mask grows with the square of their number.
    seer = seers(name)
    prompt = seer.prompt("{}{}", TALL, WIDE)
    joined = dataclasses.replace(prompt, ids=[IMAGE] * prompt.ids.count(IMAGE), sent=None)
    for each in (joined, preprocessed(joined)):
        with pytest.raises(grpc.RpcError, match=r"mm_inputs\.\w+: .* another token between"):
            check(seer, each)
