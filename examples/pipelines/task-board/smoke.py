"""Fails unless the dev server on the given port serves the home page."""

import sys
from http.client import HTTPConnection

server = HTTPConnection("127.0.0.1", int(sys.argv[1]))
server.request("GET", "/index.html")
status = server.getresponse().status
sys.exit(0 if status == 200 else f"the home page gives status {status}")
