"""Batching, paging and stopping, on plain integers. The engine knows no protocol and no torch.

Start at `loop`, which runs each step: `scheduler` plans it, a `runner` computes it, and the
scheduler applies the outcome. A request has n samples, and a span is the run of one sample's tokens
that a step computes.
"""
