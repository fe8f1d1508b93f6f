from .cli import main

main(prog_name="sglang-ref-server")
