"""The benchmarks behind `fastrec bench` and the repository's bench/. `cases.CASES` lists them."""
