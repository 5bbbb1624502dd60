"""How responses are graded."""

from pydantic import Field

from pppo_megatron.section import Section


class GradingSettings(Section):
    verifier: str | None = None
    """Your own `function(question, response, gold) -> bool`, as `module:function` or `file.py:function`."""
    workers: int = Field(default=2, ge=1)
    """The most worker processes. Each starts when it is first needed."""
    time_limit_seconds: float = Field(default=1.5, gt=0)
    """How long one answer may compute or sleep. Waiting for a worker or a busy CPU does not count."""
    memory_limit_mb: int = Field(default=1024, ge=1)
    """How far one answer may grow its worker's resident memory."""
