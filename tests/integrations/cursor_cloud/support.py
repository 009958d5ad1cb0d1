import json


def one_stage(project, **keys):
    stage = {"cli": "cursor-cloud", "prompt": "Build it.", "retry": 0, **keys}
    project.pipeline(json.dumps({"stages": {"build": stage}}))


def reason(project):
    return project.json("status")["stages"]["build"]["reason"]
