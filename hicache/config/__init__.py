"""Settings. Each field is a flag of `hicache serve`, a HICACHE_* variable and a keyword of `Engine`."""

import difflib
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from hicache.config.cache import CacheConfig
from hicache.config.fields import Group
from hicache.config.model import ModelConfig
from hicache.config.scheduler import SchedulerConfig
from hicache.config.server import ServerConfig
from hicache.errors import ConfigError, describe_invalid

__all__ = ["CacheConfig", "Config", "ModelConfig", "SchedulerConfig", "ServerConfig", "settings"]


class Config(Group):
    model: ModelConfig
    cache: CacheConfig
    scheduler: SchedulerConfig
    server: ServerConfig

    @staticmethod
    def from_options(**options: Any) -> "Config":
        """Sort flat options into their groups. None means unset."""
        group_of = {name: group for group, _, names, _ in settings() for name in names}
        grouped: dict[str, dict[str, Any]] = {group: {} for group in Config.model_fields}
        for name, value in options.items():
            if name not in group_of:
                hints = "".join(f"; did you mean {hint}?" for hint in difflib.get_close_matches(name, group_of, 1))
                raise ConfigError(f"there is no setting named {name}{hints}")
            if value is not None:
                grouped[group_of[name]][name] = value
        try:
            return Config.model_validate(grouped)
        except ValidationError as error:
            raise ConfigError(describe_invalid(error, skip=1)[0]) from None


def settings() -> list[tuple[str, str, list[str], FieldInfo]]:
    """Every setting: its group, its name, all the names that it answers to, and its field."""
    found = []
    for group, group_field in Config.model_fields.items():
        for name, field in getattr(group_field.annotation, "model_fields", {}).items():
            found.append((group, name, getattr(field.validation_alias, "choices", [name]), field))
    return found
