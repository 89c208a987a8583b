"""Everything that reads or writes files.

files.py       the workspace, atomic writes, and versioned JSON and Parquet
records.py     the keyed store of training runs and evaluations
replies.py     the cache of auxiliary models' replies
migration.py   what releases with format versions 1 and 2 stored
readers.py     users' tables, in any supported file type
"""
