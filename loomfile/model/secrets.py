"""Which variables hold secrets, going by their names."""

import re
from collections.abc import Mapping

SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(^|_)(API)?KEY(_|$)", re.IGNORECASE)
SECRET_LENGTH = 8


def secrets_in(env: Mapping[str, str]) -> dict[str, str]:
    """Value to name."""
    return {value: name for name, value in env.items() if len(value) >= SECRET_LENGTH and SECRET_NAME.search(name)}
