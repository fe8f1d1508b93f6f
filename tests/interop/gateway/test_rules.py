"""Rules and the journal, behind the real smg."""

from sglang_ref_server.testing import Rule
from tests.support import gateway


def test_a_gateway_retries_a_scripted_fault_and_passes_on_the_scripted_text(sglang_server):
    with gateway.smg("--worker-urls", gateway.url(sglang_server)) as smg:
        sglang_server.script(
            Rule(times=1, status="UNAVAILABLE"), Rule(prompt_contains="weather", text="Sunny.")
        )
        reply = smg.openai.chat.completions.create(model="sim", messages=gateway.user("weather?"))
    assert reply.choices[0].message.content == "Sunny."
    assert [call.outcome for call in sglang_server.journal.wait_for(2)] == ["fault", "finished"]
