"""The tables of the services' RPCs."""

from sglang_scheduler.proto import vllm_native as stubs
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...worker.errors import quote
from ...worker.worker import Worker
from ..service import Ports, Service, streaming_with_caller, unary, unary_with_caller
from .control import ControlRpcs
from .dialects import DEFAULT, EXACT
from .inference import InferenceRpcs
from .information import InformationRpcs
from .lora import LoraRpcs


def services(worker: Worker, ports: Ports) -> list[Service]:
    dialect = EXACT if worker.deployment.config.exact_quirks else DEFAULT
    lora, control = LoraRpcs(worker, dialect), ControlRpcs(worker)
    inference, facts = InferenceRpcs(worker, ports, dialect, lora), InformationRpcs(worker, lora)
    generating = {
        "Generate": unary_with_caller(pb.GenerateRequest, inference.generate),
        "GenerateStream": streaming_with_caller(pb.GenerateRequest, inference.stream),
    }
    controlling = {
        "GetServerInfo": unary(pb.GetServerInfoRequest, facts.server),
        "GetModelInfo": unary(pb.GetModelInfoRequest, facts.model),
        "GetKvEventSources": unary(pb.GetKvEventSourcesRequest, facts.kv_event_sources),
        "Abort": unary(pb.AbortRequest, inference.abort),
        "LoadLora": unary(pb.LoadLoraRequest, lora.load),
        "UnloadLora": unary(pb.UnloadLoraRequest, lora.unload),
        "ListLoras": unary(pb.ListLorasRequest, lora.describe),
        "PauseGeneration": unary(pb.PauseGenerationRequest, control.pause),
        "ResumeGeneration": unary(pb.ResumeGenerationRequest, control.resume),
        "IsPaused": unary(pb.IsPausedRequest, control.is_paused),
        "Sleep": unary(pb.SleepRequest, control.sleep),
        "WakeUp": unary(pb.WakeUpRequest, control.wake_up),
        "IsSleeping": unary(pb.IsSleepingRequest, control.is_sleeping),
        "UpdateWeightVersion": unary(pb.UpdateWeightVersionRequest, control.set_version),
        "GetWeightVersion": unary(pb.GetWeightVersionRequest, control.version),
    }
    tables = {"vllm.Inference": generating, "vllm.Control": controlling, "vllm.Render": {}}
    return [
        Service(name, methods, stubs, has_reflection=dialect.has_additions, explain_missing=_why)
        for name, methods in tables.items()
    ]


def _why(method: str) -> str:
    if "Weight" in method:
        advice = "it takes new weights through its admin service, under --enable-admin"
    elif method.startswith("Render"):
        advice = "apply the chat template in the client, and send the prompt to Generate"
    elif method == "Shutdown":
        advice = "it stops on SIGTERM"
    else:
        advice = "its schema lists the RPCs that it has"
    return f"this server does not serve {quote(method)}; {advice}"
