"""Real SGLang's Python runs this. It reads replies from one file, and writes to another."""

import json
import sys
from pathlib import Path

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser


def read(case, tools):
    reasoning, text, calls = "", case["reply"], []
    prompt = case.get("prompt", "")
    if name := case.get("reasoning_parser"):
        parser = ReasoningParser(
            name, force_reasoning=bool(prompt), tool_call_parser_active=True, prefix=prompt
        )
        reasoning, text = parser.parse_non_stream(text)
    if name := case.get("tool_parser"):
        text, calls = FunctionCallParser(tools, name, prefix=prompt).parse_non_stream(text or "")
    calls = [{"name": call.name, "arguments": json.loads(call.parameters)} for call in calls]
    return {"reasoning": reasoning or "", "text": text or "", "calls": calls}


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    tools = [Tool(**tool) for tool in given["tools"]]
    answer = {
        "tool_parsers": list(FunctionCallParser.ToolCallParserEnum),
        "reasoning_parsers": list(ReasoningParser.DetectorMap),
        "outcomes": [read(case, tools) for case in given["cases"]],
    }
    Path(sys.argv[2]).write_text(json.dumps(answer))
