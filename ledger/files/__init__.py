"""Files: snapshots of a directory, and restore, diff, merge and blame over them.

Nothing here knows about tasks or nodes. A snapshot is the digest of its root folder (`tree`). Paths inside
this package are bytes, relative, with `/` between names, and file contents are as stored: masked.
"""
