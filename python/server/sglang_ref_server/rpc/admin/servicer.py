"""The table of the admin RPCs."""

from sglang_scheduler.proto import admin as stubs
from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...worker.worker import Worker
from ..service import Ports, Service, streaming, unary, uploading
from .control import ControlRpcs
from .scripting import ScriptingRpcs
from .weights import WeightRpcs


def services(worker: Worker, _: Ports) -> list[Service]:
    scripting, control, weights = ScriptingRpcs(worker), ControlRpcs(worker), WeightRpcs(worker)
    methods = {
        "SetScript": unary(pb.SetScriptRequest, scripting.set_script),
        "ReleaseStalls": unary(pb.ReleaseStallsRequest, scripting.release_stalls),
        "ReadJournal": unary(pb.ReadJournalRequest, scripting.read_journal),
        "Reset": unary(pb.ResetRequest, control.reset),
        "UpdateWeights": uploading(pb.UpdateWeightsRequest, weights.from_bytes),
        "UpdateWeightsFromFolder": unary(pb.UpdateWeightsFromFolderRequest, weights.from_folder),
        "UpdateWeightsFromUrls": unary(pb.UpdateWeightsFromUrlsRequest, weights.from_urls),
        "UpdateWeightsFromGroup": unary(pb.UpdateWeightsFromGroupRequest, weights.from_group),
        "InitWeightsGroup": unary(pb.InitWeightsGroupRequest, weights.join_group),
        "DestroyWeightsGroup": unary(pb.DestroyWeightsGroupRequest, weights.leave_group),
        "GetWeight": streaming(pb.GetWeightRequest, weights.read),
        "GetWeightsChecksum": unary(pb.GetWeightsChecksumRequest, weights.checksum),
        "SetWeightVersion": unary(pb.SetWeightVersionRequest, weights.set_version),
        "LoadAdapter": uploading(pb.LoadAdapterRequest, weights.load_adapter),
        "Pause": unary(pb.PauseRequest, control.pause),
        "Resume": unary(pb.ResumeRequest, control.resume),
        "AbortAll": unary(pb.AbortAllRequest, control.abort_all),
        "ReleaseMemory": unary(pb.MemoryRequest, control.release_memory),
        "ResumeMemory": unary(pb.MemoryRequest, control.resume_memory),
        "GetState": unary(pb.GetStateRequest, control.get_state),
        "SetState": unary(pb.Settings, control.set_state),
        "StartExpertRecord": unary(pb.ExpertRecordRequest, control.start_expert_record),
        "StopExpertRecord": unary(pb.ExpertRecordRequest, control.stop_expert_record),
        "DumpExpertRecord": unary(pb.ExpertRecordRequest, control.dump_expert_record),
    }
    return [Service("sglang_ref_server.admin.v1.Admin", methods, stubs)]
