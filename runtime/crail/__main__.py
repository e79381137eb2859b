from crail.cli import main

main(prog_name="crail")
