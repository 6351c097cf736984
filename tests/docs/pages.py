"""Parse the README and the docs into Markdown tokens, code blocks and shell commands."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def iter_tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield token
        yield from token.children or ()


def list_code_blocks(page, language):
    return [token.content for token in iter_tokens(page) if token.type == "fence" and token.info == language]


def list_command_lines(page):
    lines = (line for block in list_code_blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def split_commands(line):
    """Return the argv of each command in the pipeline or `&&` list `line`, without redirections."""
    parts = re.split(r" (?:\||&&) ", line)
    return [shlex.split(re.sub(r" [<>] \S+", "", part)) for part in parts]


def get_trimtab_arguments(argv):
    """Return the arguments in `argv`, or `None` if it runs a program other than Trimtab."""
    argv = argv[1:] if argv[:2] == ["kubectl", "trimtab"] else argv
    return argv[1:] if Path(argv[0]).name == "trimtab" else None
