from llmhip._cli import main

main(prog_name="llmhip")
