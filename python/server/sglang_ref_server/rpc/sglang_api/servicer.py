"""The table of the service's RPCs."""

from functools import partial

from sglang_scheduler.proto import sglang_api_v1 as stubs
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...worker.worker import Worker
from ..service import Method, Ports, Service, streaming_with_caller, unary, unary_with_caller
from . import corpora, profiling, sessions
from .control import ControlRpcs
from .dialects import DEFAULT, EXACT
from .generation import GenerationRpcs
from .information import InformationRpcs
from .scoring import score
from .unserved import Hints
from .weights import WeightRpcs


def services(worker: Worker, ports: Ports) -> list[Service]:
    config = worker.deployment.config
    dialect = EXACT if config.exact_quirks else DEFAULT
    hints = Hints()
    generation, information = GenerationRpcs(worker, dialect, hints), InformationRpcs(worker, ports)
    methods = {
        "Generate": streaming_with_caller(pb.GenerateRequest, generation.generate),
        "Abort": unary(pb.AbortRequest, generation.abort),
        "HealthCheck": unary(pb.HealthCheckRequest, information.health),
        "GetModelInfo": unary(pb.GetModelInfoRequest, information.model),
        "GetServerInfo": unary(pb.GetServerInfoRequest, information.server),
        "ListModels": unary(pb.ListModelsRequest, information.models),
        "Detokenize": unary(pb.DetokenizeRequest, information.detokenize),
        "OpenAiScore": unary_with_caller(pb.OpenAiScoreRequest, partial(score, worker, dialect)),
        "StartProfile": unary(pb.StartProfileRequest, partial(profiling.start, worker)),
        "StopProfile": unary(pb.StopProfileRequest, partial(profiling.stop, worker)),
        "OpenSession": unary(pb.OpenSessionRequest, partial(sessions.open_session, worker)),
        "CloseSession": unary(pb.CloseSessionRequest, partial(sessions.close_session, worker)),
        "AddExternalCorpus": unary(pb.AddExternalCorpusRequest, partial(corpora.add, worker)),
        "RemoveExternalCorpus": unary(
            pb.RemoveExternalCorpusRequest, partial(corpora.remove, worker)
        ),
        "ListExternalCorpora": unary(
            pb.ListExternalCorporaRequest, partial(corpora.listing, worker)
        ),
    }
    admin = _admin_methods(worker, hints)

    def explain_missing(name: str) -> str:
        if name in admin:
            return f"{name} is served only with --enable-admin"
        return f"this stand-in for SGLang does not serve {name}"

    service = Service(
        "sglang.api.v1.SglangService",
        methods | admin if config.enable_admin else methods,
        stubs,
        has_standard_health=dialect.has_standard_services,
        has_reflection=dialect.has_standard_services,
        explain_missing=explain_missing,
    )
    return [service]


def _admin_methods(worker: Worker, hints: Hints) -> dict[str, Method]:
    control, weights = ControlRpcs(worker, hints), WeightRpcs(worker, hints)
    return {
        "PauseGeneration": unary(pb.PauseGenerationRequest, control.pause),
        "ContinueGeneration": unary(pb.ContinueGenerationRequest, control.resume),
        "ReleaseMemoryOccupation": unary(pb.ReleaseMemoryOccupationRequest, control.release_memory),
        "ResumeMemoryOccupation": unary(pb.ResumeMemoryOccupationRequest, control.resume_memory),
        "LoadLoraAdapter": unary(pb.LoadLoraAdapterRequest, control.load_adapter),
        "UnloadLoraAdapter": unary(pb.UnloadLoraAdapterRequest, control.unload_adapter),
        "UpdateWeightVersion": unary(pb.UpdateWeightVersionRequest, weights.set_version),
        "UpdateWeightsFromDisk": unary(pb.UpdateWeightsFromDiskRequest, weights.from_disk),
        "InitWeightsUpdateGroup": unary(pb.InitWeightsUpdateGroupRequest, weights.join_group),
        "DestroyWeightsUpdateGroup": unary(
            pb.DestroyWeightsUpdateGroupRequest, weights.leave_group
        ),
        "BeginWeightUpdate": unary(pb.BeginWeightUpdateRequest, weights.begin),
        "UpdateWeightsFromDistributed": unary(
            pb.UpdateWeightsFromDistributedRequest, weights.from_group
        ),
        "EndWeightUpdate": unary(pb.EndWeightUpdateRequest, weights.end),
    }
