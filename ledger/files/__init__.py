"""Files: snapshots of a directory, and restore, diff, merge and blame over them.

A snapshot is the digest of its root folder (`tree`). `methods` has what a trace offers its users. Paths inside
this package are bytes, relative, with `/` between names, and file contents are as stored: masked.
"""
