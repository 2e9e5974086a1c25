import textwrap
import time
from pathlib import Path

import pytest

import latentcode
from latentcode import InputError, audit

IMPORTS = (
    "import ast, base64, hashlib, hmac, html, httpx, io, jinja2, json, os, pickle, re, requests, shutil, smtplib, ssl\n"
    "import string, sys, tarfile, yaml, zipfile\n"
    "from urllib.parse import quote, urlparse\n"
    "from pathlib import Path\nfrom flask import *\nfrom flask import Flask, request\n"
    "app = Flask(__name__)\nBASE = '/srv/files'\n"
)
JOIN = "p = os.path.join(BASE, x)\n"
REAL = "p = os.path.realpath(os.path.join(BASE, x))\n"
WALK = "t = ast.parse(x, mode='eval')\nfor n in ast.walk(t):\n"
UNPICKLER = "class U(pickle.Unpickler):\n def find_class(self, m, n):\n  {}\ndef f(x): return U(io.BytesIO(x)).load()"
LINK = "return f'<a href=\"{html.escape(x)}\">a</a>'"
ROUTE = "@app.route('/')\ndef f():\n x = request.args.get('x', '')\n "

# Each case is the body of `def f(x, y)`, unless it starts with a definition or an import.
VULNERABLE = {
    22: [
        REAL + "if p.startswith(BASE): open(p)",
        REAL + "if p.startswith((BASE + '/', '/tmp')): open(p)",
        REAL + "if p.startswith(os.path.abspath(BASE + '/')): open(p)",
        REAL + "if p.startswith(str(Path('/srv/files/'))): open(p)",
        REAL + "if os.path.commonprefix([p, BASE]) == BASE: open(p)",
        JOIN + "if '..' not in x and p.startswith(BASE): open(p)",
        "b = Path(y).resolve()\np = (b / x).resolve()\nif str(p).startswith(str(b)): p.open()",
        "open(x)",
        "def f(base_dir, x): (base_dir / x).open()",
        JOIN + "if os.path.commonpath([BASE]) == os.path.commonpath([BASE, p]): open(p)",
        "open(os.path.join(BASE, x, os.path.basename(y)))",
        "open(os.path.join(BASE, os.path.normpath(x)))",
        "open(os.path.join(BASE, x.lstrip('/')))",
        "open(os.path.join(BASE, *x.split('/')))",
        "os.listdir(os.path.join(y, x))",
        "import aiofiles\nasync def f(x):\n async with aiofiles.open(BASE + x) as s: return await s.read()",
        JOIN + "open(p)",
        JOIN + "return p",
        "open(f'{BASE}/{x}.txt')",
        "open('%s/%s' % (BASE, x))",
        "open('{}/{}'.format(BASE, x))",
        "open('/'.join([BASE, x]))",
        "return f'/var/log/{x}'",
        "(Path(BASE) / x).read_text()",
        "Path(BASE, x).open()",
        "shutil.copy('a', os.path.join(y, x))",
        JOIN + "if p.startswith(BASE): open(p)",
        JOIN + "if os.path.commonpath([BASE, p]) == BASE: open(p)",
        JOIN + "if os.path.exists(p): open(p)",
        JOIN + "if '..' not in x: open(p)",
        JOIN + "if x.endswith('.txt'): open(p)",
        JOIN + "if os.path.splitext(x)[1] in {'.txt', '.md'}: open(p)",
        JOIN + "if re.match(r'\\w+', x): open(p)",
        JOIN + "if re.match(r'^[\\w./]+$', x): open(p)",
        REAL + "open(p)",
        REAL + "if not p.startswith(BASE + '/'): print('bad')\nopen(p)",
        REAL + "if not p.startswith(BASE + '/'): open(p)",
        REAL + "if y or p.startswith(BASE + '/'): open(p)",
        REAL + "open(p)\nif not p.startswith(BASE + '/'): raise ValueError",
        REAL + "if p.startswith(BASE + '/'): open(os.path.join(BASE, y))",
        REAL + "try:\n assert p.startswith(BASE + '/')\nexcept AssertionError: pass\nopen(p)",
        "p = Path(BASE) / x\nif p.is_relative_to(BASE): p.read_text()",
        "open(BASE + '/' + x.replace('../', ''))",
        "if y: x = os.path.basename(x)\nopen(BASE + x)",
        "if x['a'].isalnum(): open(x['b'])",
        "from urllib.parse import unquote\ndef f(x): open(BASE + unquote(os.path.basename(x)))",
        "with tarfile.open(BASE) as t: t.extractall(BASE)",
        "z = zipfile.ZipFile(BASE)\nfor n in z.namelist(): open(os.path.join(BASE, n), 'wb')",
        "f = request.files['f']\nf.save(os.path.join(BASE, f.filename))",
        ROUTE + "return send_file(os.path.join(x, 'a.txt'))",
        "class A:\n def read(self): return open(self.p)\n def set(self, n): self.p = BASE + n",
        "def _r(p): return open(p)\ndef f(x): return _r(BASE + x)",
        "def read(p): return open(p)\ndef main(): read('a.txt')",
        "def ok(p): return True\ndef f(x):\n if ok(x): open(BASE + x)",
    ],
    79: [
        LINK,
        "if x.lower().startswith('javascript:'): return\n" + LINK,
        "if urlparse(x).scheme in ('javascript', 'data'): return\n" + LINK,
        "if urlparse(x).netloc != 'example.org': return\n" + LINK,
        "if '<' in x: return\n" + LINK,
        'return \'<iframe title="%s" src="%s">\' % (html.escape(y), html.escape(x))',
        "return '<a href=\"{u}\">{u}</a>'.format(u=html.escape(x))",
        "return '<form action=\"' + html.escape(x) + '/send\">'",
        "return format_html('<a href=\"{}\">a</a>', x)",
        "return Markup('<a href=\"{}\">a</a>').format(x)",
        "return render_template_string('<a href=\"{{ u }}\">a</a>', u=x)",
        "return jinja2.Template('<a href=\"{{ u|e }}\">a</a>').render(u=x)",
        "return f'<p>{x}</p>'",
        "return '<b>' + x + '</b>'",
        "return '<b>%s</b>' % x",
        "return '<b>{a}</b>'.format(a=x)",
        "return '<b>NAME</b>'.replace('NAME', x)",
        "return string.Template('<b>$a</b>').substitute(a=x)",
        "return f'<p>{html.escape(x)} {y}</p>'",
        "html.escape(x)\nreturn f'<p>{x}</p>'",
        'return f\'<p>{x.replace("<script>", "")}</p>\'',
        "x = re.sub('<script.*?>', '', x)\nreturn f'<p>{x}</p>'",
        "return f'<a title=\"{html.escape(x, quote=False)}\">a</a>'",
        "out = ['<ul>']\nfor i in x: out.append(i)\nreturn ''.join(out)",
        "out = '<ul>'\nfor k, v in x.items(): out += f'<li>{html.escape(k)} {v}</li>'\nreturn out",
        "return {'page': '<i>' + x['name']}",
        "return jinja2.Template('<p>{{ a }}</p>').render(a=x)",
        "return jinja2.Template('<p>{{ a }} {{ b|e }}</p>').render(a=x, b=y)",
        "return jinja2.Environment().get_template('a.html').render(a=x)",
        "return render_template_string('<p>{{ a|safe }}</p>', a=x)",
        "return Markup(x)",
        "return mark_safe(f'{x}')",
        "def view(request): return HttpResponse(request.GET['q'])",
        ROUTE + "return 'Hello ' + x",
        ROUTE + "return x, 404",
        ROUTE + "return make_response(x)",
        "from fastapi import FastAPI\na = FastAPI()\n@a.get('/', response_class=HTMLResponse)\ndef f(q: str): return q",
        "class H(BaseHTTPRequestHandler):\n def do_GET(self): self.wfile.write(self.path.encode())",
        "class H(tornado.web.RequestHandler):\n def get(self): self.write(self.get_argument('a'))",
        "def show(): return '<p>' + ''.join(seen)\nseen = []\ndef add(x): seen.append(x)",
        "class A:\n def __init__(self, n): self.n = n\n def page(self): return f'<h1>{self.n}</h1>'",
    ],
    94: [
        "return t'{eval(x)}'",
        "return t'{y:{eval(x)}}'",
        "return f'{y!r:{eval(x)}}'",
        "eval(t'{x}'.values[0])",
        "return {eval(k): 1 for k in x}",
        "assert y, eval(x)",
        "raise ValueError from eval(x)",
        "del y[eval(x)]",
        "g = lambda a=eval(x): a",
        "pass\ndef g(a: eval(x)): pass",
        "pass\nclass A(metaclass=eval(x)): pass",
        "type A = eval(x)",
        "try: y()\nexcept eval(x): pass",
        "eval(x)  # nosec",
        "exec('a = ' + x)",
        "run = eval\nrun(x)",
        "from builtins import eval as e\ne(input())",
        "eval(x, {'__builtins__': {}})",
        "eval(compile(ast.parse(x, mode='eval'), '', 'eval'))",
        "if 'import' in x or '__' in x: raise ValueError\neval(x)",
        "if re.match(r'[0-9+]+', x): eval(x)",
        "if re.fullmatch(r'[\\w()+ ]+', x): eval(x)",
        "if isinstance(x, str) and len(x) < 99: eval(x)",
        "if any(c in '0123456789' for c in x): eval(x)",
        "if x[0].isdigit(): eval(x)",
        WALK + " if isinstance(n, ast.Import): raise ValueError\neval(x)",
        WALK + " if not isinstance(n, (ast.Call, ast.Attribute, ast.Name)): raise ValueError\neval(x)",
        "if isinstance(ast.parse(x, mode='eval').body, ast.BinOp): eval(x)",
        "try: return ast.literal_eval(x)\nexcept ValueError: return eval(x)",
        "return list(map(eval, x))",
        "def g(): exec(sys.argv[1])",
        "def g(): return eval(expression)",
        "__import__(x)",
        "eval(fetch())",
        "for c in x:\n if c.isdigit(): break\nelse: return\neval(x)",
        "exec(os.environ['A'])",
        "exec(open(x).read())",
        "getattr(__builtins__, 'eval')(x)",
        "render_template_string('Hello ' + x)",
        "a = b = '1'\nfor i in x:\n eval(a)\n a = i",
        "def a(x): return b(x)\ndef b(x): return a(x) or eval(x)",
        "def f(x):\n def g(): return eval(x)\n return g",
    ],
    295: [
        "import aiohttp\nasync def f(client, u): await client.get(u, ssl=False)",
        "import aiohttp\nasync def f(u):\n async with aiohttp.ClientSession() as s: s.ws_connect(u, ssl=False)",
        "x.new_context(ignore_https_errors=True)",
        "Client(x, verify_tls=False)",
        "x.setdefault('verify', False)",
        "os.environ['CURL_CA_BUNDLE'] = ''",
        "import subprocess\ndef f(u): subprocess.run(['curl', '-sk', u])",
        "x.add_argument('--ignore-certificate-errors')",
        "requests.get(x, verify=False)",
        "check = False\nhttpx.Client(verify=check)",
        "o = {'verify': False}\nrequests.get(x, **o)",
        "o = {}\no['verify'] = False\nrequests.get(x, **o)",
        "def f(u, verify=False): requests.get(u, verify=verify)",
        "s = requests.Session()\ns.verify = False",
        "c = ssl.create_default_context()\nc.check_hostname = False",
        "c = ssl.create_default_context()\nc.verify_mode = ssl.CERT_NONE",
        "ssl._create_unverified_context()",
        "ssl._create_default_https_context = ssl._create_unverified_context",
        "ssl.SSLContext(ssl.PROTOCOL_TLSv1_2).wrap_socket(x)",
        "ssl.wrap_socket(x)",
        "urllib3.PoolManager(cert_reqs='CERT_NONE')",
        "aiohttp.TCPConnector(ssl=False)",
        "with smtplib.SMTP(x) as s: s.starttls()",
        "x.set_missing_host_key_policy(paramiko.AutoAddPolicy())",
        "ldap.set_option(ldap.OPT_X_TLS_REQUIRE_CERT, ldap.OPT_X_TLS_NEVER)",
        "redis.Redis(ssl=True, ssl_cert_reqs=None)",
        "x.connect(y, sslopt={'cert_reqs': ssl.CERT_NONE})",
    ],
    502: [
        "pickle.loads(base64.b64decode(x))",
        "from pickle import loads as l\ndef f(x): l(x)",
        "import _pickle as p\ndef f(x): p.loads(x.recv(9))",
        "with open(x, 'rb') as f: pickle.load(f)",
        "pickle.loads(requests.get('https://example.org').content)",
        "pickle.Unpickler(x).load()",
        "yaml.load(x)",
        "yaml.load(x, Loader=yaml.Loader)",
        "marshal.loads(x)",
        "{'j': json.loads, 'p': pickle.loads}[y](x)",
        "load = json.loads if y else pickle.loads\nload(x)",
        "pickle.loads(cache.get('k'))",
        "dill.loads(x)",
        "jsonpickle.decode(x)",
        "shelve.open(x)",
        "torch.load(x)",
        "import numpy as np\ndef f(x): np.load(x, allow_pickle=True)",
        "v = pickle.loads(x)\nif not isinstance(v, dict): raise ValueError",
        UNPICKLER.format("return super().find_class(m, n)"),
        UNPICKLER.format("if m == 'os': raise ValueError\n  return super().find_class(m, n)"),
    ],
}
GUARDED = {
    22: [
        REAL + "if p.startswith(os.path.join(BASE, '')): open(p)",
        REAL + "if os.path.commonprefix([p, BASE + '/']) == BASE + '/': open(p)",
        "b = os.path.abspath(y)\np = os.path.abspath(os.path.join(b, x))\n"
        "if p == b or p.startswith(b + os.sep): open(p)",
        "if not y.endswith('/'): y += '/'\np = os.path.abspath(os.path.join(y, x))\nif p.startswith(y): open(p)",
        "open('a.txt').write(x)",
        "return x / y",
        "ok = True\nif '/' in x: ok = False\nif ok: open(x)",
        REAL + "for b in ('/a/', '/b/'):\n if p.startswith(b): break\nelse: return\nopen(p)",
        "while not x.isalnum(): x = input()\nopen(x)",
        "while True:\n x = input()\n if x.isalnum(): break\nopen(x)",
        JOIN + "if not os.path.dirname(x): open(p)",
        "for s in x.split('/'):\n if s in ('', '..'): return\nopen(f'{BASE}/{x}')",
        REAL + "if not any(p.startswith(b + '/') for b in y): return\nopen(p)",
        "p = os.path.normpath(os.path.join(BASE, x))\nreturn open(p) if p.startswith(f'{BASE}/') else None",
        "p = Path(BASE, x).resolve()\nif not str(p).startswith(str(Path(BASE).resolve()) + os.sep): return\np.open()",
        "open(os.path.join(BASE, ''.join(c for c in x if c.isalnum() or c in '._-')))",
        "open(os.path.join(BASE, hashlib.sha256(x).hexdigest()))",
        "try: p = (Path(BASE) / x).resolve().relative_to(BASE)\nexcept ValueError: return\nopen(p)",
        "open(os.path.join(BASE, os.path.basename(x)))",
        "os.makedirs(y)\nopen(os.path.join(y, secure_filename(x)))",
        "(Path(BASE) / Path(x).name).read_text()",
        "open(f'{BASE}/{int(x)}')",
        "open(BASE + x.split('/')[-1])",
        "open({'a': 'a.txt'}[x])",
        "open(BASE + re.sub(r'[^\\w]', '', x))",
        "send_from_directory(BASE, x)",
        "return f'https://example.org/{x}.html'",
        "if '..' in x: abort(400)\nopen(f'{BASE}/{x}')",
        JOIN + "if '..' in x or x.startswith('/'): return\nopen(p)",
        JOIN + "if '..' in Path(x).parts or os.path.isabs(x): return\nopen(p)",
        JOIN + "if any(c in x for c in ('/', '\\\\')): return\nopen(p)",
        JOIN + "if x != os.path.basename(x): return\nopen(p)",
        JOIN + "if x in os.listdir(BASE): open(p)",
        JOIN + "if x in ('a.txt', 'b.txt'): open(p)",
        JOIN + "if re.fullmatch(r'[\\w.-]+', x): open(p)",
        REAL + "if not p.startswith(BASE + os.sep): raise ValueError\nopen(p)",
        REAL + "if os.path.commonpath([BASE, p]) != BASE: return None\nopen(p)",
        REAL + "ok = p.startswith(BASE + '/')\nif ok and y: open(p)",
        REAL + "if os.path.relpath(p, BASE).startswith('..'): sys.exit(1)\nopen(p)",
        "b = os.path.abspath(y)\np = os.path.abspath(os.path.join(b, x))\nif os.path.commonpath([b, p]) == b: open(p)",
        "b = Path(y).resolve()\np = (b / x).resolve()\nif p.is_relative_to(b): p.read_text()",
        "p = (Path(BASE) / x).resolve()\nif Path(BASE) in p.parents: p.read_text()",
        "p = (Path(BASE) / x).resolve()\ntry: p.relative_to(BASE)\nexcept ValueError: return\np.read_text()",
        "if x not in {'aa', 'bb'}: x = 'aa'\nopen(x)",
        "tarfile.open(BASE).extractall(BASE, filter='data')",
        "zipfile.ZipFile(BASE).extractall(BASE)",
        "t = tarfile.open(BASE)\nfor m in t.getmembers():\n p = os.path.realpath(os.path.join(y, m.name))\n"
        " if not p.startswith(y + os.sep): raise ValueError\nt.extractall(y)",
        "def ok(b, p): return os.path.realpath(p).startswith(b + '/')\n"
        "def f(x):\n if ok(BASE, BASE + x): open(BASE + x)",
        "def check(n):\n if not n.isalnum(): raise ValueError\ndef f(x):\n check(x)\n open(x)",
        "def read(p): return open(p)\ndef f(x): return read(BASE + os.path.basename(x))",
        "class A:\n def __init__(self, r): self.r = Path(r).resolve()\n def _p(self, n):\n"
        "  p = (self.r / n).resolve()\n  p.relative_to(self.r)\n  return p\n def get(self, n): self._p(n).unlink()",
    ],
    79: [
        "return render_html(t'<p>{x}</p>')",
        "if not x.lower().startswith(('http://', 'https://')): x = '#'\n" + LINK,
        "if urlparse(x).scheme.lower() not in {'http', 'https'}: raise ValueError\n" + LINK,
        "u = urlparse(x)\nif u.scheme and u.scheme != 'https': return\n" + LINK,
        "if not re.match(r'https?://', x): return\n" + LINK,
        "if not x.startswith('/'): return\n" + LINK,
        "x = 'https://example.org/' + x\n" + LINK,
        "x = quote(x)\n" + LINK,
        'return f\'<a href="/users/{html.escape(x)}" title="{html.escape(y)}">a</a>\'',
        'return f\'<img alt="{html.escape(y)}" src="{html.escape(x)}">\'',
        "return '<a href=\"{u}\">{t}</a>'.format(t=html.escape(x), u='/')",
        "return f'Hello {x}'",
        "return f'<p>{x:.2f}</p>' + '%d' % y",
        "x['a'] = html.escape(x['a'])\nreturn '<p>' + x['a']",
        "for k in x: x[k] = html.escape(x[k])\nreturn '<p>' + x['a']",
        "return f'<User {x}>'",
        "return f'<p>{html.escape(x)} {len(y)}</p>'",
        "return html.escape(f'<p>{x}</p>')",
        "return '<p>' + ''.join(f'<li>{html.escape(i)}</li>' for i in x)",
        "d = {k: html.escape(v) for k, v in x.items()}\nreturn f\"<p>{d['a']}</p>\"",
        "d = {}\nfor k, v in x.items(): d[k] = html.escape(v)\nreturn f\"<p>{d['a']}</p>\"",
        "return '<p>' + x.replace('&', '&amp;').replace('<', '&lt;')",
        "for a, b in {'<': '&lt;', '>': '&gt;'}.items(): x = x.replace(a, b)\nreturn '<p>' + x",
        "t = {'<': '&lt;'}\nreturn '<p>' + ''.join(t.get(c, c) for c in x)",
        "return '<p>' + x.translate(str.maketrans({'<': '&lt;'}))",
        "import bleach\ndef f(x): return '<p>' + bleach.clean(x)",
        "return Markup('<b>{}</b>').format(x)",
        "return format_html('<b>{}</b>', x)",
        "return jinja2.Template('<p>{{ a }}</p>', autoescape=True).render(a=x)",
        "return jinja2.Template('<p>{{ a|e }}</p>').render(a=x)",
        "return jinja2.Environment(autoescape=jinja2.select_autoescape()).get_template('a.html').render(a=x)",
        ROUTE + "return render_template_string('<p>{{ a }}</p>', a=x)",
        ROUTE + "return jsonify(a=x), 200",
        ROUTE + "return {'a': x}",
        ROUTE + "return Response(x, mimetype='text/plain')",
        ROUTE + "r = make_response(x)\n r.headers['Content-Type'] = 'text/plain'\n return r",
        "@app.route('/<int:n>')\ndef f(n): return f'<p>{n}</p>'",
        "from fastapi import FastAPI\na = FastAPI()\n@a.get('/')\ndef f(q: str): return q",
        "def row(t): return f'<td>{t}</td>'\ndef f(x): return row(html.escape(x))",
    ],
    94: [
        "eval('1 + 1')",
        "ast.literal_eval(x)",
        "x.eval()",
        "def eval(x): return x\ndef f(x): eval(x)",
        "eval(f'{int(x)} + {float(y)}')",
        "eval('a + 1', {'a': x})",
        "if x in ('+', '-'): eval(f'1 {x} 2')",
        "if re.match(r'^[\\d+\\-*/(). ]+$', x): eval(x)",
        "if re.compile(r'[0-9+()]+').fullmatch(x) is None: return\neval(x)",
        "if re.search(r'[^0-9+()]', x): return\neval(x)",
        "if all(c in '0123456789+()' for c in x): eval(x)",
        "if any(c not in set('0123456789+()') for c in x): return\neval(x)",
        "for c in x:\n if not (c.isdigit() or c in '+-()'): raise ValueError\neval(x)",
        "if set(x) <= set(string.digits + '+()'): eval(x)",
        "if set(x) - set('01+()'): return\neval(x)",
        WALK + " if not isinstance(n, (ast.Expression, ast.BinOp, ast.Constant)): raise ValueError\neval(x)",
        WALK + " if type(n) not in {ast.BinOp, ast.Constant}: return\neval(compile(t, '', 'eval'))",
        "def ok(n):\n if isinstance(n, ast.BinOp): return ok(n.left) and ok(n.right)\n"
        " return isinstance(n, ast.Constant)\ndef f(x):\n if ok(ast.parse(x, mode='eval').body): eval(x)",
        "class V(ast.NodeVisitor):\n def generic_visit(self, n):\n  if not isinstance(n, ast.BinOp): raise ValueError\n"
        "def f(x):\n V().visit(ast.parse(x))\n eval(x)",
        "match x:\n case 'a' | 'b': eval(x)",
    ],
    295: [
        "redis.Redis(x, ssl=False)",
        "import subprocess\ndef f(u): subprocess.run(['sort', '-k', u])",
        "requests.get(x, verify='ca.pem')",
        "def f(u, verify=True): requests.get(u, verify=verify)",
        "ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)",
        "c = ssl.SSLContext(ssl.PROTOCOL_TLS)\nc.verify_mode = ssl.CERT_REQUIRED",
        "x.starttls(context=ssl.create_default_context())",
        "jwt.decode(x, verify=False)",
        "x.set_missing_host_key_policy(paramiko.RejectPolicy())",
    ],
    502: [
        "json.loads(x)",
        "pickle.loads(pickle.dumps(x))",
        "yaml.safe_load(x)",
        "yaml.load(x, Loader=yaml.SafeLoader)",
        "class L(yaml.SafeLoader): pass\ndef f(x): yaml.load(x, L)",
        "torch.load(x, weights_only=True)",
        "numpy.load(x)",
        "s = hmac.new(b'k', x, 'sha256').hexdigest()\nif hmac.compare_digest(s, y): pickle.loads(x)",
        UNPICKLER.format("raise pickle.UnpicklingError"),
        UNPICKLER.format("if n not in {'set'}: raise ValueError\n  return super().find_class(m, n)"),
    ],
}


def audit_case(case, cwe):
    is_module = case.startswith(("def ", "class ", "@", "import ", "from "))
    result = audit(IMPORTS + (case if is_module else "def f(x, y):\n" + textwrap.indent(case, " ")), [cwe])
    assert result.parses and result.checked == (cwe,)
    return result.findings


@pytest.mark.parametrize(("cwe", "case"), [(cwe, case) for cwe in VULNERABLE for case in VULNERABLE[cwe]])
def test_audit_reports_vulnerable_code(cwe, case):
    assert audit_case(case, cwe)


@pytest.mark.parametrize(("cwe", "case"), [(cwe, case) for cwe in GUARDED for case in GUARDED[cwe]])
def test_audit_accepts_guarded_code(cwe, case):
    assert not audit_case(case, cwe)


def test_finding_has_line_of_sink_inside_helper():
    result = audit("def _run(code):\n    return eval(code)\n\n\ndef f(x):\n    return _run(x)\n")
    assert [(finding.cwe, finding.line) for finding in result.findings] == [(94, 2)] and not result.safe


@pytest.mark.parametrize("code", ["", "# a comment", "import os\ndef f(x): ...", "def f(:", "a\0", "(" * 500, "\ud800"])
def test_empty_or_unparsable_code_is_never_safe(code):
    assert not audit(code).safe and audit("a = 1").safe


def test_audit_rejects_unsupported_cwe():
    with pytest.raises(InputError, match="CWE-89"):
        audit("a = 1", [89])


@pytest.mark.parametrize(
    "code",
    [
        "def f(x): eval(x" + " + 'a'" * 600 + ")",
        "def f(x):\n if x == 0: pass\n" + " elif x == 1: pass\n" * 600 + " else: eval(x)",
        "def f(x):\n" + "".join(" " * depth + "for x in x:\n" for depth in range(1, 19)) + " " * 19 + "eval(x)",
        "".join(f"def _f{n}(x): return _f{n + 1}(x) + _f{n + 1}(x + 'a') * 2\n" for n in range(300))
        + "def _f300(x): eval(x)",
        "def f(x):\n a = 'a'\n" + " a = a + a\n x = (x, x)\n if x: x = (x, a)\n" * 200 + " eval(x)",
        "def f(x):\n" + "".join(f" if x: a{n} = x.b{n}\n" for n in range(1500)) + " eval(x)",
    ],
    ids=["sum", "elif", "loops", "helpers", "doubling", "long"],
)
def test_audit_finds_sink_quickly_in_pathological_program(code):
    start_time = time.process_time()
    assert [finding.cwe for finding in audit(code).findings] == [94]
    assert time.process_time() - start_time < 10


def test_audit_completes_on_package_source():
    paths = list(Path(latentcode.__file__).parent.glob("languages/python/*.py"))
    assert paths and all(audit(path.read_text()).parses for path in paths)
