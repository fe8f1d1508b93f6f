import pytest

from sglang_ref_server.worker import limits
from tests.support.servers import eventually
from tests.support.training import pb, versions, worker
from tests.support.upstream import completes


@pytest.mark.slow
@pytest.mark.parametrize("extra", [0, 1])
def test_the_trailer_lists_every_version_that_fits(extra):
    count, rest = divmod(limits.VERSIONS_TRAILER_CHARS + extra, limits.VERSION_CHARS + 1)
    names = [f"{number}-".ljust(limits.VERSION_CHARS, "v") for number in range(count)]
    names.append("z" * rest)
    with worker() as own:
        own.admin.SetState(pb.Settings(step_delay_s=0.005))
        call = None
        for name in names:
            own.admin.SetWeightVersion(pb.SetWeightVersionRequest(version=name))
            call, steps = call or own.start(max_new_tokens=None), own.state().steps
            eventually(lambda steps=steps: own.state().steps > steps)
        own.admin.AbortAll(pb.AbortAllRequest())
        assert completes(call)
    assert len(versions(call)) <= limits.VERSIONS_TRAILER_CHARS
    assert versions(call).split(",") == ([names[0], "", *names[2:]] if extra else names)
