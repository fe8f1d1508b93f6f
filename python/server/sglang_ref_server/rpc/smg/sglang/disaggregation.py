"""Routes a request by the worker's role. Both halves get the same message at the same time."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.events import Update
from ....engine.request import Request
from ....worker import checks
from ....worker.errors import invalid
from ....worker.generation.pending import PendingRequest
from ....worker.worker import Site

_FIELD = "disaggregated_params"
_NO_TRANSFER = "2.2.2.2"  # Upstream's marker for warm-up and health requests.


def run(
    site: Site, message: pb.GenerateRequest, order: PendingRequest
) -> AsyncGenerator[Update, None]:
    config, params = site.deployment.config, message.disaggregated_params
    mode = config.disaggregation_mode
    if message.HasField("disaggregated_params") != config.is_disaggregated:
        problem = f"a {mode} worker needs it"
        raise invalid(_FIELD, problem if config.is_disaggregated else "needs --disaggregation-mode")
    if not config.is_disaggregated or params.bootstrap_host == _NO_TRANSFER:
        return site.worker.run(order)
    room = str(checks.integer(f"{_FIELD}.bootstrap_room", params.bootstrap_room, 0, 2**31 - 1))
    if mode == "prefill":
        order = order.changed(_one_token)
        return site.handoff.prefill(f"{_FIELD}.bootstrap_room", order, room, awaits_peer=True)
    host, port = params.bootstrap_host, params.bootstrap_port
    peer = site.handoff.peer(f"{_FIELD}.bootstrap_host", host, f"{_FIELD}.bootstrap_port", port)
    order = order.changed(lambda request: replace(request, score_prompt_from=None))
    return site.handoff.decode(order, peer, room)


def _one_token(request: Request) -> Request:
    limit = request.token_limit(max_length=len(request.prompt) + 1)
    return replace(request, stopping=replace(request.stopping, max_new_tokens=limit))
