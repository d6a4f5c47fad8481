"""Infrastructure for run_all.py and the examples. A reader of the paper can skip all of it.

cli.py, validation.py    flags, and the checks on settings
errors.py                the one-line errors of a command
model.py                 GPT-2 small, with cached capture and patching
training.py              cached SAE training, split into jobs
saved_saes.py            SAE files, read on demand
cache.py, files.py       cache keys, and atomic file writes
parallel.py              worker threads, torchrun ranks, progress bars and timing
run_directory.py         config.json, output files, and earlier formats
tables.py                results as rows
figures.py, report.py    rows as pictures and Markdown
"""
