from jaxql.cli import run

run()
