"""`enginekiln completion`: print the shell code that completes commands and their arguments."""

from argparse import ArgumentParser, Namespace

from argcomplete.shell_integration import shellcode

from enginekiln.cli import output


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell")
    parser.set_defaults(run=print_code)
    output.add_output_options(parser, has_json=False)


def print_code(arguments: Namespace) -> None:
    print(shellcode(["enginekiln"], shell=arguments.shell))
