"""The table of the admin RPCs, and Reset."""

from functools import partial

from sglang_scheduler.proto import admin as stubs
from sglang_scheduler.proto.admin import admin_pb2 as pb

from ..service import Service, unary
from ..site import Site
from .testing import Testing


def service(site: Site) -> Service:
    testing = Testing(site)
    methods = {
        "SetScript": unary(pb.SetScriptRequest, testing.set_script),
        "ReleaseStalls": unary(pb.ReleaseStallsRequest, testing.release_stalls),
        "ReadJournal": unary(pb.ReadJournalRequest, testing.read_journal),
        "Reset": unary(pb.ResetRequest, partial(_reset, site)),
    }
    return Service("sglang_ref_server.admin.v1.Admin", methods, stubs)


async def _reset(site: Site, _: pb.ResetRequest) -> pb.ResetResponse:
    await site.stage.clear()
    site.abort_all()
    await site.worker.reset()
    return pb.ResetResponse()
