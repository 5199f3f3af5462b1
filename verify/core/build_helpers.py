"""The functions that a subject's construction may call, as source: a reproducer holds those that it uses."""

from collections.abc import Mapping

HELPERS: Mapping[str, str] = {
    "with_keys": '''
def with_keys(groups, **keys):
    """Parameter groups with these keys, where they have none of their own."""
    groups = list(groups)
    if not (groups and isinstance(groups[0], dict)):
        groups = [{"params": groups}]
    return [{**keys, **group} for group in groups]
''',
}
