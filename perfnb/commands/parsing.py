"""Parses a command's words with argparse and runs it. argparse's errors become PerfnbErrors."""

from __future__ import annotations

import argparse
import re
from itertools import takewhile
from typing import Any, NoReturn

import perfnb
from perfnb.commands import help
from perfnb.commands.arguments import TRUTH, Cell, Command, Namespace, Unreadable
from perfnb.commands.grammar import COMMANDS
from perfnb.errors import PerfnbError, nearest

_FLAG = re.compile(r"--?[^\W\d][\w-]*(?==|$)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PerfnbError(f"{message[:1].upper()}{message[1:]}; see `{self.prog} --help`.")


def execute(
    words: list[str], program: str, namespace: Namespace = None, cell: Cell | None = None
) -> Any:
    """Run a command and return its result, or print help and return None."""
    if len(words) > 1 and words[0] == "help":
        words = [words[1], "--help"]
    if not words or words[0] in ("-h", "--help", "help"):
        print(help.overview(program))
        return None
    if words == ["--version"]:
        print(f"perfnb {perfnb.__version__}")
        return None
    name, *rest = words
    if name not in COMMANDS:
        raise PerfnbError(
            f"There is no command {name!r}; use {', '.join(COMMANDS)}.{nearest(name, COMMANDS)}"
        )
    rest = _guarded(COMMANDS[name], rest)
    if {"-h", "--help"} & set(takewhile("--".__ne__, rest)):
        print(_parser(name, program).format_help() + help.examples(name, program))
        return None
    command = COMMANDS[name]
    if cell is not None and command.call_cell is None:
        raise PerfnbError(f"{name} takes no cell; write %perfnb {name}, with one percent sign.")
    keywords = parse(name, rest, program, namespace)  # first: a mistake should not wait for torch
    if cell is not None and command.call_cell is not None:
        return command.call_cell(keywords, cell)
    return command.call(keywords) if command.call else getattr(perfnb, name)(**keywords)


def parse(name: str, words: list[str], program: str, namespace: Namespace) -> dict[str, Any]:
    """Return the keywords that `words` give. The others keep the function's defaults."""
    command, parser = COMMANDS[name], _parser(name, program)
    words, passed_on = _spelt_out(command, words, parser.prog), {}
    for argument in command.arguments:
        if argument.rest and "--" in words and program[:2] != "%%":
            at = words.index("--")
            words, passed_on = words[:at], {argument.keyword: words[at + 1 :]}
    given = vars(parser.parse_intermixed_args(words)) | passed_on
    keywords = {}
    for argument in command.arguments:
        found, values = given.get(argument.keyword), []
        if found is None or found == []:
            continue
        for word in found if isinstance(found, list) else [found]:
            try:
                values.append(argument.read(word, namespace))
            except Unreadable as expected:
                raise PerfnbError(f"{argument.flag} is {word!r}; give {expected}.") from None
        keywords[argument.keyword] = values if argument.many else values[0]
    return keywords


def _guarded(command: Command, words: list[str]) -> list[str]:
    """Puts `--` before a script's name, so that the flags after it are the script's."""
    if not any(argument.rest for argument in command.arguments):
        return words
    flags = {a.flag: a for a in command.arguments if not a.positional}
    for at, word in enumerate(words):
        before = flags.get(words[at - 1]) if at else None
        if word == "--":
            break
        if word[:1] != "-" and (before is None or (before.switch and word.lower() not in TRUTH)):
            return [*words[:at], "--", *words[at:]]
    return words


def _spelt_out(command: Command, words: list[str], program: str) -> list[str]:
    """Gives every switch its value, so that `--plain net` does not take `net` for one."""
    flags = {a.flag: a for a in command.arguments if not a.positional}
    negations = {f"--no-{flag[2:]}": flag for flag, a in flags.items() if a.negatable}
    spelt: list[str] = []
    for at, word in enumerate(words):
        if word == "--":
            return spelt + words[at:]
        following = words[at + 1].lower() if at + 1 < len(words) else None
        flag = match[0] if (match := _FLAG.match(word)) else None
        if word in negations:
            word = f"{negations[word]}=off"
        elif flag is not None and flag not in flags:
            hint = nearest(flag, [*flags, *negations])
            raise PerfnbError(f"There is no flag {flag}; see `{program} --help`.{hint}")
        elif word in flags and flags[word].switch and following not in (*TRUTH, "auto"):
            word = f"{word}=on"
        spelt.append(word)
    return spelt


def _parser(name: str, program: str) -> _Parser:
    command = COMMANDS[name]
    objects = "a variable's name" if program[0] == "%" else "file.py:name or package.module:name"
    positionals = [a for a in command.arguments if a.positional and program[:2] != "%%"]
    usage = " ".join(
        a.metavar if a.required else f"[{a.metavar}{' ...' if a.many else ''}]" for a in positionals
    )
    parts = [usage] * bool(usage) + ["[flags]"] * any(not a.positional for a in command.arguments)
    takes_rest = any(a.rest for a in command.arguments)
    parser = _Parser(
        f"{program} {name}",
        usage=" ".join(["%(prog)s", *(parts[::-1] if takes_rest else parts)]),
        description=f"{command.help[0].upper()}{command.help[1:]}.",
        epilog=command.epilog and command.epilog.replace("{objects}", objects),
        add_help=False,
        allow_abbrev=False,
    )
    for a in command.arguments:
        about: dict[str, Any] = {"metavar": a.metavar, "help": a.help.replace("%", "%%")}
        if a in positionals:
            count = "*" if a.many else None if a.required else "?"
            parser.add_argument(a.keyword, nargs=count, **about)
        elif not a.positional:
            action = "append" if a.many else "store"
            parser.add_argument(a.flag, action=action, nargs="?" if a.switch else None, **about)
    return parser
