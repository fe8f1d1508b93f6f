"""smg-grpc-servicer's SGLang servicer over a scripted request manager. It prints its port.

It runs as a process of its own, because it replaces sglang and torch with mocks.
"""

import asyncio
import collections
import importlib.abc
import importlib.machinery
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import sglang_scheduler_pb2_grpc

LONGEST_PROMPT = 8


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        is_mocked = name.partition(".")[0] in ("sglang", "torch", "numpy")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_mocked else None

    def exec_module(self, module):
        module.__getattr__ = lambda name: MagicMock(name=name)


class Manager:
    """Sample i counts up from 100 * (i + 1), and a token's logprob is -id / 1024."""

    gracefully_exit, last_receive_tstamp = False, 0.0

    def auto_create_handle_loop(self):
        pass

    def _cleanup_request_state(self, request_id):
        pass

    async def abort_request(self, request_id):
        return True

    async def embedding_request(self, obj, request_id):
        return asyncio.sleep(0, {"embedding": [float(each) for each in obj.input_ids]})

    async def generate_request(self, obj, request_id, grpc_context=None):
        count, samples = obj.sampling_params.max_new_tokens, range(obj.sampling_params.n)
        if (length := len(obj.input_ids)) > LONGEST_PROMPT:
            message = (
                f"Input length ({length} tokens) exceeds the maximum allowed length "
                f"({LONGEST_PROMPT + 1} tokens)."
            )
            reason = {"type": "abort", "status_code": 400, "message": message}
            yield {"meta_info": {"finish_reason": reason}}
        elif obj.stream:
            for step in range(count):
                for index in samples:
                    yield output(obj, index, step, step + 1) | {"index": index}
        else:
            outputs = [output(obj, index, 0, count) for index in samples]
            yield outputs if len(outputs) > 1 else outputs[0]


def output(request, index, start, end):
    def logprobs(ids, values):
        return {"token_logprobs_idx": ids, "token_logprobs_val": values}

    prompt, ids = list(request.input_ids), [100 * (index + 1) + at for at in range(start, end)]
    is_last = end == request.sampling_params.max_new_tokens
    meta = {"prompt_tokens": len(prompt), "completion_tokens": end}
    found = {"token_ids": ids, "finished": is_last, "meta_info": meta}
    if is_last:
        meta["finish_reason"] = {"type": "length"}
    if request.return_logprob:
        found["output_logprobs"] = logprobs(ids, [-each / 1024 for each in ids])
    if start == 0 and request.logprob_start_len >= 0:
        scored = prompt[request.logprob_start_len :]
        found["input_logprobs"] = logprobs(scored, [None] + [-each / 1024 for each in scored[1:]])
    return found


class SamplingParams(SimpleNamespace):
    n = 1

    def normalize(self, tokenizer):
        pass


async def main():
    sys.meta_path.insert(0, Mocks())
    from smg_grpc_servicer.sglang import servicer

    servicer.SGLSamplingParams = SamplingParams
    servicer.TokenizedGenerateReqInput = servicer.TokenizedEmbeddingReqInput = SimpleNamespace
    names = dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), "scripted")
    unset = dict.fromkeys(("kv_events_config", "weight_version", "preferred_sampling_params"))
    is_embedding = "--is-embedding" in sys.argv
    arguments = MagicMock(**names, **unset, language_only=False, is_embedding=is_embedding)
    config = SimpleNamespace(get_default_sampling_params=dict)
    model = collections.defaultdict(
        lambda: None, vocab_size=128256, max_req_input_len=LONGEST_PROMPT + 1
    )
    service = servicer.SGLangSchedulerServicer(Manager(), arguments, config, model, {})

    server = grpc.aio.server()
    sglang_scheduler_pb2_grpc.add_SglangSchedulerServicer_to_server(service, server)
    services = ["sglang.grpc.scheduler.SglangScheduler", reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
