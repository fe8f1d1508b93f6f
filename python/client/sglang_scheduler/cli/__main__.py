from sglang_scheduler.cli import main

main(prog_name="sglang-scheduler")
