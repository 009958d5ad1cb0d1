board: real
work.develop: {text: Added the search box., files: {site/search.html: <input type="search">}}
work.retest:
  outputs: {works: false, evidence: "GET /search.html?q=about lists no page."}
work[1].develop:
  - {text: Added the page., files: {site/about.html: <h1>About</h1>}}
  - {text: Linked it., files: {site/index.html: <h1>Welcome</h1><a href="about.html">About</a>}}
work[1].retest:
  - outputs: {works: false, evidence: GET / has no link to the page.}
  - outputs: {works: true, evidence: "GET / links to /about.html, which gives 200."}
work[3].develop: {text: Added robots.txt., files: {site/robots.txt: "User-agent: *\nDisallow: /drafts\n"}}
work[3].retest:
  outputs: {works: true, evidence: GET /robots.txt disallows /drafts.}
write-back: real
