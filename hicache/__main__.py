from hicache.cli import app

app(prog_name="hicache")
