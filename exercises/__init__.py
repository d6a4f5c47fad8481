"""Exercises: write the stubs in steering.py. The other files check and run them."""
