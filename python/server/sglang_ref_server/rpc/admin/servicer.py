"""The table of the admin RPCs."""

from functools import partial

from sglang_scheduler.proto import admin as stubs
from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...worker.worker import Site
from ..service import Service, streaming, unary, uploading
from .control import Control
from .groups import Groups
from .testing import Testing
from .turns import Turns
from .weights import WeightCalls


def service(site: Site) -> Service:
    testing, turns = Testing(site), Turns(site)
    control, groups = Control(site, turns), Groups(site, turns)
    weights = WeightCalls(site, turns, groups)
    methods = {
        "SetScript": unary(pb.SetScriptRequest, testing.set_script),
        "ReleaseStalls": unary(pb.ReleaseStallsRequest, testing.release_stalls),
        "ReadJournal": unary(pb.ReadJournalRequest, testing.read_journal),
        "Reset": unary(pb.ResetRequest, control.reset),
        "UpdateWeights": uploading(pb.UpdateWeightsRequest, weights.from_bytes),
        "UpdateWeightsFromFolder": unary(pb.UpdateWeightsFromFolderRequest, weights.from_folder),
        "UpdateWeightsFromUrls": unary(pb.UpdateWeightsFromUrlsRequest, weights.from_urls),
        "UpdateWeightsFromGroup": unary(pb.UpdateWeightsFromGroupRequest, weights.from_group),
        "InitWeightsGroup": unary(pb.InitWeightsGroupRequest, groups.join),
        "DestroyWeightsGroup": unary(pb.DestroyWeightsGroupRequest, groups.leave),
        "GetWeight": streaming(pb.GetWeightRequest, weights.read),
        "GetWeightsChecksum": unary(pb.GetWeightsChecksumRequest, weights.checksum),
        "SetWeightVersion": unary(pb.SetWeightVersionRequest, weights.set_version),
        "LoadAdapter": uploading(pb.LoadAdapterRequest, weights.load_adapter),
        "Pause": unary(pb.PauseRequest, control.pause),
        "Resume": unary(pb.ResumeRequest, control.resume),
        "AbortAll": unary(pb.AbortAllRequest, control.abort_all),
        "ReleaseMemory": unary(pb.MemoryRequest, partial(control.move_memory, is_held=False)),
        "ResumeMemory": unary(pb.MemoryRequest, partial(control.move_memory, is_held=True)),
        "GetState": unary(pb.GetStateRequest, control.get_state),
        "SetState": unary(pb.Settings, control.set_state),
    }
    return Service("sglang_ref_server.admin.v1.Admin", methods, stubs)
