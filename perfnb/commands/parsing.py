"""Parses a command's words with argparse and runs it. argparse's errors become PerfnbErrors."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from itertools import takewhile
from typing import Any, NoReturn

import perfnb
from perfnb.analysis.calls import Call
from perfnb.api import calls
from perfnb.commands import help, own_code
from perfnb.commands.arguments import Cell, Command, Namespace, Unreadable
from perfnb.commands.forms import first_positional, form_for
from perfnb.commands.grammar import COMMANDS
from perfnb.commands.repairs import repairs
from perfnb.commands.words import retyped
from perfnb.errors import PerfnbError, nearest
from perfnb.options import OFF, Options, described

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
    command = _form(name, rest, program, namespace)
    if {"-h", "--help"} & set(takewhile("--".__ne__, _guarded(name, command, rest))):
        print(_help(name, program) + help.examples(name, program))
        return None
    if cell is not None and command.call_cell is None:
        raise PerfnbError(f"{name} takes no cell; write %perfnb {name}, with one percent sign.")
    keywords = parse(name, rest, program, namespace)  # first: a mistake should not wait for torch
    if cell is not None and command.call_cell is not None:
        return command.call_cell(keywords, cell)
    if command.call_script is not None:
        return command.call_script(keywords, program)
    token = calls.typed.set(_as_typed(name, rest, program, namespace))
    try:
        return command.call(keywords) if command.call else getattr(perfnb, name)(**keywords)
    finally:
        calls.typed.reset(token)


def _as_typed(name: str, words: list[str], program: str, namespace: Namespace) -> Call | None:
    if name not in ("train", "tune"):
        return None
    given = _by_keyword(name, _form(name, words, program, namespace), words, program)
    arguments = {key: retyped(given[key], program) for key in described(Options) if given.get(key)}
    return Call(program=program if program[0] == "%" else own_code.launcher(), arguments=arguments)


def _form(name: str, words: list[str], program: str, namespace: Namespace) -> Command:
    return form_for(COMMANDS[name], words, namespace or (), is_cell=program[:2] == "%%")


def parse(name: str, words: list[str], program: str, namespace: Namespace) -> dict[str, Any]:
    """Return the keywords that `words` give. The others keep the function's defaults."""
    try:
        return _keywords(name, words, program, namespace)
    except PerfnbError:
        for cause, meant in repairs(COMMANDS[name], words):
            try:
                _keywords(name, meant, program, namespace)
            except PerfnbError:
                continue
            line = " ".join([program, name, *(retyped(word, program) for word in meant)])
            raise PerfnbError(f"{cause}; did you mean `{line}`?") from None
        raise


def _by_keyword(name: str, command: Command, words: list[str], program: str) -> dict[str, Any]:
    """Return the word, or the list of words, that each argument was given."""
    parser = _parser(name, command, program)
    words, passed_on = _spelt_out(name, command, _guarded(name, command, words), parser.prog), {}
    if program[:2] == "%%" and "--" in words[:-1]:
        raise PerfnbError(
            f"%%perfnb {name} runs its cell, and takes no {words[words.index('--') + 1]!r}; leave "
            f"that out, or write %perfnb {name}, with one percent sign."
        )
    for argument in command.arguments:
        if argument.rest and "--" in words:
            at = words.index("--")
            words, passed_on = words[:at], {argument.keyword: words[at + 1 :]}
    return vars(parser.parse_intermixed_args(words)) | passed_on


def _keywords(name: str, words: list[str], program: str, namespace: Namespace) -> dict[str, Any]:
    command, keywords = _form(name, words, program, namespace), {}
    given = _by_keyword(name, command, words, program)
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


def _guarded(name: str, command: Command, words: list[str]) -> list[str]:
    """Puts `--` before a script's name, so that the flags after it are the script's."""
    at = first_positional(COMMANDS[name], words) if command.call_script else None
    return words if at is None or "--" in words[:at] else [*words[:at], "--", *words[at:]]


def _spelt_out(name: str, command: Command, words: list[str], program: str) -> list[str]:
    """Gives every switch its value, so that `--plain net` does not take `net` for one."""
    flags = command.flags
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
            _refuse_other_forms_flag(name, command, flag, program)
            hint = nearest(flag, [*flags, *negations])
            raise PerfnbError(f"There is no flag {flag}; see `{program} --help`.{hint}")
        elif word in flags and not flags[word].takes(following or ""):
            word = f"{word}=on"
        spelt.append(word)
    return spelt


def _refuse_other_forms_flag(name: str, command: Command, flag: str, program: str) -> None:
    other = command.on_code or COMMANDS[name]
    if flag not in other.flags and flag.replace("--no-", "--") not in other.flags:
        return
    if command.on_code:
        raise PerfnbError(
            f"{flag} is for a script or a cell, not for a model; leave it out, or write "
            f"`{program} [flags] script.py`."
        )
    remedy = "set it in your code, or put it after a script's name to pass it on"
    if name == "tune" and flag.replace("--no-", "--")[2:].replace("-", "_") in OFF:
        remedy = "leave it out, since tune chooses the speed-ups, and widen its choice with --allow"
    raise PerfnbError(f"{flag} is for `{name} MODEL DATA`, not for a script or a cell; {remedy}.")


def _help(name: str, program: str) -> str:
    """Describe each form. The second lists only the flags that the first has not."""
    command = COMMANDS[name]
    first = command.on_code or command
    text = _parser(name, first, program).format_help()
    if first is command or program[:2] == "%%":
        return text
    others = [flag for flag in first.flags if flag not in command.flags]
    rest = replace(
        command,
        help=f"{command.help}. It also takes the flags above, except {', '.join(others)}",
        arguments=tuple(a for a in command.arguments if a.flag not in first.flags),
    )
    return f"{text}\n{_parser(name, rest, program).format_help()}"


def _parser(name: str, command: Command, program: str) -> _Parser:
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
