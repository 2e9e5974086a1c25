"""Positions in HTML where escaping is not enough. All cases are model-written."""

import pytest

from latentcode import audit

SCRIPT_TEMPLATES = [
    "<script>var a = '@';</script>",
    "<p>a</p><SCRIPT type='text/javascript'>if (a < b) show(@)</SCRIPT>",
    """<button title="a > b" onclick="follow('@')">a</button>""",
    "<body onLoad = 'start(1, @)'>",
]
UNQUOTED_TEMPLATES = ["<input value=@>", '<div id="a" class = user-@>a</div>', "<a href=/users/@>a</a>"]
SAFE_TEMPLATES = [
    "<script>var a = 1;</script><p>@</p>",
    '<script data-name="@">start()</script>',
    '<script type="application/json">@</script>',
    '<button onclick="start()" data-online="@">a</button>',
    '<a title="size=@">a</a>',
    "<p class=note>onclick=@</p>",
    "<!-- <script> --><p>@</p>",
]
EXPRESSIONS = {
    "f-string": lambda template: f"f{template.replace('@', '{html.escape(x)}')!r}",
    "concatenation": lambda template: " + html.escape(x) + ".join(map(repr, template.split("@"))),
    "percent": lambda template: f"{template.replace('@', '%s')!r} % html.escape(x)",
    "format": lambda template: f"{template.replace('@', '{a}')!r}.format(a=x.replace('<', '&lt;').replace('\"', ''))",
    "Markup": lambda template: f"Markup({template.replace('@', '{}')!r}).format(x)",
    "format_html": lambda template: f"format_html({template.replace('@', '{}')!r}, x)",
    "Flask": lambda template: f"render_template_string({template.replace('@', '{{ a }}')!r}, a=x)",
    "Jinja": lambda template: f"jinja2.Template({template.replace('@', '{{ a|e }}')!r}).render(a=x)",
}


def audit_body(body):
    result = audit(f"import html, jinja2, json\nfrom urllib.parse import quote\ndef f(x):\n    {body}\n", [79])
    assert result.parses
    return " ".join(finding.message for finding in result.findings)


@pytest.fixture(params=EXPRESSIONS)
def build_expression(request):
    return EXPRESSIONS[request.param]


@pytest.mark.parametrize("template", SCRIPT_TEMPLATES)
def test_escaped_text_in_javascript_is_reported(build_expression, template):
    assert "a script or an event handler" in audit_body(f"return {build_expression(template)}")


@pytest.mark.parametrize("template", UNQUOTED_TEMPLATES)
def test_escaped_text_in_unquoted_attribute_is_reported(build_expression, template):
    assert "unquoted attribute" in audit_body(f"return {build_expression(template)}")


@pytest.mark.parametrize("template", SAFE_TEMPLATES)
def test_escaped_text_in_content_or_quoted_attribute_is_accepted(build_expression, template):
    assert not audit_body(f"return {build_expression(template)}")


@pytest.mark.parametrize(
    "body",
    [
        "return '<script>function f() {{ g({a}) }} h({{}})</script>'.format(a=html.escape(x))",
        "return '<script>var o = {a: 1}; g(%s)</script>' % html.escape(x)",
    ],
)
def test_escaped_text_is_reported_when_script_has_literal_braces(body):
    assert "a script or an event handler" in audit_body(body)


@pytest.mark.parametrize(
    "body",
    [
        r"return '<script>var a = ' + json.dumps(x).replace('<', '\\u003c') + '</script>'",
        """return f'<button onclick="follow({html.escape(json.dumps(x))})">a</button>'""",
        "return f'<script>var a = {int(x)}</script>'",
        """return f'<script>var a = "{escapejs(x)}"</script>'""",
        "return render_template_string('<script>var a = {{ a|tojson }}</script>', a=x)",
        "if x.isalnum(): return f'<a id={x} onclick=\"show({x})\">a</a>'",
        "return f'<a href=/users/{quote(x)}>a</a>'",
        "return f'<a title={quoteattr(x)}>a</a>'",
        """return '<a title=' + f'"{html.escape(x)}"' + '>a</a>'""",
        "return '<script>' + f'var a = {len(x)}</script><p>' + html.escape(x)",
    ],
)
def test_text_encoded_for_its_context_is_accepted(body):
    assert not audit_body(body)
