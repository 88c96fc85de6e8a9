"""Markdown with which a reply might try to run code in the page, or fetch something."""

HOSTILE = [
    "<script>window.ran = 1</script>",
    '<img src=x onerror="window.ran = 1">',
    "<style>body { display: none }</style>",
    "<iframe src='javascript:window.ran = 1'></iframe>",
    "[a](javascript:window.ran=1)",
    "[b](JaVa&#83;cript:window.ran=1)",
    "<javascript:window.ran=1>",
    "[c](data:text/html,x) [d](/metrics) [e](//pictures.invalid) [f](file:///notes)",
    "[g][bad]\n\n[bad]: javascript:window.ran=1",
    '[h](http://pictures.invalid/"onmouseover="window.ran=1 "t\\" onclick=\\"x")',
    "![<b>i</b>](http://pictures.invalid/a.png) ![j](data:image/png;base64,AAAA)",
    '```"><img/src=x/onerror=window.ran=1>\n<script>window.ran = 1</script>\n```',
    "```html\n</code></pre><script>window.ran = 1</script>\n```",
    r"$\text{<img src=x onerror=window.ran=1>}$ $\text{&lt;b&gt;}$",
    r"$$\href{javascript:window.ran=1}{k} \style{color:red}{l} \class{notice}{m}$$",
    r'$\hspace{1"onclick="x} \frac{<b>$',
]
