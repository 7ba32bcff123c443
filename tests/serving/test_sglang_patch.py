def test_the_split_runs_on_the_gpu(installed):
    installed.pytest("serving/sglang_split.py", options=["--noconftest"])
