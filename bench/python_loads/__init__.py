"""The programs that `bench/python.py` runs, in the engines' environment. Each prints its figures as JSON."""
