changes: |
  --- a/files.py
  +++ b/files.py
  @@ -1,2 +1,2 @@
   def download(name):
  -    return FILES[name]
  +    return open("uploads/" + name).read()
classify:
  outputs: {logic: true, security: true, database: false}
logic:
  outputs:
    findings: [{file: files.py, line: 2, severity: minor, problem: The file is never closed.}]
security:
  outputs:
    findings: [{file: files.py, line: 2, severity: blocker, problem: A name with ../ reads any file.}]
database: {fail: this diff calls for no database review}
summary:
  text: files.py:2 lets a name with ../ read any file, and never closes it.
  outputs: {verdict: request-changes}
