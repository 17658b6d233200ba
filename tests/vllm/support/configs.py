"""Values for vLLM's `kv_transfer_config`."""


def create_multi_config(*children):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": list(children)},
    }
