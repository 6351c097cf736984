"""Every page, heading, file, command, flag and environment variable that the docs refer to exists."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import (
    PAGES,
    ROOT,
    get_trimtab_arguments,
    iter_tokens,
    list_code_blocks,
    list_command_lines,
    split_commands,
)
from trimtab_cli.main import build_cli

CLI_GROUP = build_cli()
FLAGS_BY_COMMAND = {
    name: {"--help", *(flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))}
    for name, command in {"": CLI_GROUP, **CLI_GROUP.commands}.items()
}
THIRD_PARTY_FLAGS = {"--enable-aggregator-routing", "--no-hooks", "--recommender-name", "--set", "--set-file"}

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def collect_anchors(page):
    tokens = list(iter_tokens(page))
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_code_spans(page):
    return [token.content for token in iter_tokens(page) if token.type == "code_inline"]


def test_links_resolve(page):
    links = [urlsplit(link) for token in iter_tokens(page) if (link := token.attrGet("href") or token.attrGet("src"))]
    for link in (url for url in links if not url.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in collect_anchors(target), link.geturl()


def test_repository_paths_exist(page):
    pattern = r"(?<![\w/.-])(?:libs|services|tests|deploy|docs|examples|benchmarks)/[\w./-]*[\w/]"
    referenced_paths = re.findall(pattern, "\n".join([*list_code_spans(page), *list_command_lines(page)]))
    missing_paths = [path for path in referenced_paths if not (ROOT / path).exists()]
    assert missing_paths in ([], ["deploy/web"])  # kubectl's short name for a Deployment


def test_commands_and_flags_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    inline_commands = [span for span in list_code_spans(page) if re.match("(make|trimtab|kubectl trimtab) ", span)]
    for argv in (argv for line in [*inline_commands, *list_command_lines(page)] for argv in split_commands(line)):
        if argv[0] == "make":
            assert argv[1] in targets
        elif arguments := get_trimtab_arguments(argv):
            known_flags = FLAGS_BY_COMMAND["" if arguments[0].startswith("-") else arguments[0]]
            used_flags = {argument.partition("=")[0] for argument in arguments if re.match(r"--?\w", argument)}
            assert used_flags <= known_flags, argv


def test_standalone_flags_and_variables_exist(page):
    flags = {match[0] for span in list_code_spans(page) if (match := re.match(r"--[\w-]+", span))}
    assert flags - set().union(*FLAGS_BY_COMMAND.values(), THIRD_PARTY_FLAGS) == set()
    variables = {parameter.envvar for command in CLI_GROUP.commands.values() for parameter in command.params}
    help_text = " ".join(parameter.help for command in CLI_GROUP.commands.values() for parameter in command.params)
    referenced_variables = re.findall(r"TRIMTAB_(?!TEST_)[A-Z_]+", page.read_text())
    assert [name for name in referenced_variables if name not in variables and name not in help_text] == []


def test_unlabelled_code_blocks_contain_no_commands(page):
    assert not re.search(r"^(trimtab|kubectl|helm|make) ", "".join(list_code_blocks(page, "")), re.MULTILINE)
