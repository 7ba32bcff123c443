"""A build setting that is on or off, and that only `config_setting` reads."""

def _bool_flag_impl(_ctx):
    return []

bool_flag = rule(implementation = _bool_flag_impl, build_setting = config.bool(flag = True))
