"""Prints what SGLang makes of each list of server flags on an H100. Run by SGLang's Python; needs no GPU."""

import json
import sys
from unittest.mock import patch

from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

H100 = {"is_cuda": True, "is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_sm": 90}
FIELDS = (
    "enable_fp32_lm_head max_running_requests mem_fraction_static page_size kv_cache_dtype enable_memory_saver "
    "disable_overlap_schedule disable_radix_cache enable_priority_scheduling enable_mixed_chunk "
    "speculative_algorithm speculative_num_draft_tokens speculative_attention_mode"
)

load_plugins()
with (
    override_platform(**H100, device_capability=(9, 0)),
    patch.object(memory_hook, "get_device_memory_capacity", return_value=81559),
):
    for flags in json.load(sys.stdin):
        arguments = prepare_server_args([*flags, "--device=cuda"])
        arguments.resolve_once()
        arguments.check_server_args()
        resolved = resolving_view(arguments)
        graphs = resolved.cuda_graph_config
        found = {name: getattr(resolved, name) for name in FIELDS.split()}
        found["backends"] = attention_backends_of(resolved)
        found["graph_rows"] = max(graphs.decode.bs)
        found["graphs"] = [graphs.prefill.backend, graphs.decode.backend]
        print("resolved", json.dumps(found, default=str))
