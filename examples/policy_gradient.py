"""Teaches `tiny` to write in lower-case letters, by policy gradient on a CPU.

The server samples, a transformers model learns, and its weights go back after every step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import transformers

from sglang_ref_server.testing import Server
from sglang_scheduler import AdminClient, SchedulerClient

STEPS, SAMPLES, TOKENS = 20, 32, 8


class Step(NamedTuple):
    """What one step of training showed."""

    version: str  # This names the weights that sampled.
    reward: float
    logprob_gap: float  # The trainer and the server disagree by at most this.


def train(client: SchedulerClient, admin: AdminClient) -> Iterator[Step]:
    model = transformers.AutoModelForCausalLM.from_pretrained(client.model_info().tokenizer_path)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    prompt = client.tokenize("Say: ")

    for step in range(STEPS):
        rollout = client.generate(
            prompt, n=SAMPLES, max_new_tokens=TOKENS, ignore_eos=True, logprobs=True, seed=step
        )
        samples = rollout.completions
        tokens = torch.tensor([sample.token_ids for sample in samples])
        served = torch.tensor([[token.logprob for token in sample.logprobs] for sample in samples])
        # A token of `tiny` is a byte. The reward is the share of them from a to z.
        rewards = ((tokens >= ord("a")) & (tokens <= ord("z"))).float().mean(dim=1)

        inputs = torch.tensor([prompt + sample.token_ids[:-1] for sample in samples])
        logits = model(inputs).logits[:, -TOKENS:]
        logprobs = logits.log_softmax(dim=-1).gather(-1, tokens[..., None])[..., 0]
        loss = -((rewards - rewards.mean()) * logprobs.sum(dim=1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        admin.update_weights(model.state_dict())
        (version,) = rollout.weight_versions
        yield Step(version, rewards.mean().item(), (logprobs - served).abs().max().item())


def main() -> None:
    torch.set_num_threads(1)  # More threads would only contend with the server's.
    transformers.logging.disable_progress_bar()
    with Server("tiny", device="cpu") as server:
        print("weights  reward  logprob gap")
        for version, reward, gap in train(server.client(), server.admin):
            print(f"{version:>7}  {reward:6.2f}  {gap:11.1e}  {'#' * round(40 * reward)}")


if __name__ == "__main__":
    main()
