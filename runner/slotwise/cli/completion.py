"""Shell completion is typer's, but for the zsh script.

zsh loads that script at the first Tab, and typer's only registers a function then, so that Tab
does nothing. Nor does it complete after `--flag=`.
"""

from contextlib import suppress

_ZSH_SCRIPT = """
#compdef %(prog_name)s

%(complete_func)s() {
  local typed=${words[1,CURRENT]}
  compset -P 1 '--*='
  eval "$(_TYPER_COMPLETE_ARGS=$typed %(autocomplete_var)s=complete_zsh %(prog_name)s)"
}

compdef %(complete_func)s %(prog_name)s
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
  %(complete_func)s
fi
"""


def use_own_zsh_script() -> None:
    # typer has no public way. If this table moves, its own script still works from the second Tab.
    with suppress(ImportError):
        from typer._completion_shared import _completion_scripts

        _completion_scripts["zsh"] = _ZSH_SCRIPT
