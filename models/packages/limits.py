"""What one package may hold. docs/failures.md lists these limits."""

MAX_MANIFEST_BYTES = 16 * 2**20
MAX_MEMBER_BYTES = 512 * 2**20
"""The limit on any member but a table, which is the most that Redis holds in one value."""
MAX_ROW_GROUP_BYTES = 2**30
MAX_TABLE_BYTES = 64 * 2**30
"""The limit on a table once it is unpacked, as is the one on a row group."""
