"""A stand-in for the part of the Hub's HTTP API that huggingface_hub calls to commit over Git LFS and to read."""

import base64
import hashlib
import json
from dataclasses import dataclass

from flask import Flask, abort, make_response, request

TOKEN = "hf_dummy"


@dataclass
class Repo:
    private: bool
    commits: list[dict[str, bytes]]

    @property
    def head(self):
        return f"{len(self.commits):040}"


def is_large(content_size):
    return content_size == 4096 or content_size > 2**20  # the samples' weights, and what is really large


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub:
    def __init__(self):
        self.repos, self.objects = {}, {}
        self.app = Flask(__name__)
        self.app.before_request(self.authorise)
        for method, rule, view in [
            ("POST", "/api/repos/create", self.create),
            ("POST", "/api/validate-yaml", self.validate_yaml),
            ("GET", "/api/models/<org>/<name>", self.info),
            ("GET", "/api/models/<org>/<name>/revision/<revision>", self.info),
            ("POST", "/api/models/<org>/<name>/preupload/main", self.preupload),
            ("POST", "/<org>/<name>.git/info/lfs/objects/batch", self.batch),
            ("PUT", "/objects/<oid>", self.store),
            ("POST", "/api/models/<org>/<name>/commit/main", self.commit),
            ("GET", "/<org>/<name>/resolve/<revision>/<path:path>", self.resolve),
        ]:
            self.app.add_url_rule(rule, view_func=view, methods=[method])

    def authorise(self):
        if request.method != "PUT" and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return {}, 401, {"X-Error-Message": "Invalid credentials in Authorization header"}

    def repo(self, org, name):
        return self.repos.get(f"{org}/{name}") or abort(make_response({}, 404, {"X-Error-Code": "RepoNotFound"}))

    def create(self):
        repo_id = f"{request.json['organization']}/{request.json['name']}"
        if repo_id in self.repos:
            abort(409)
        private = request.json.get("visibility") == "private" or request.json.get("private") is True
        self.repos[repo_id] = Repo(private, [{".gitattributes": b"*.bin filter=lfs diff=lfs merge=lfs -text\n"}])
        return {"url": request.host_url + repo_id}

    def validate_yaml(self):
        return {"errors": [], "warnings": []}

    def info(self, org, name, revision=None):
        repo, siblings = self.repo(org, name), []
        for path, content in repo.commits[int(revision or 0) - 1].items():
            lfs = {"sha256": sha256(content), "size": len(content), "pointerSize": 130}
            details = {"size": len(content), "lfs": lfs if is_large(len(content)) else None}
            siblings.append({"rfilename": path} | (details if request.args.get("blobs") else {}))
        return {"id": f"{org}/{name}", "sha": revision or repo.head, "private": repo.private, "siblings": siblings}

    def preupload(self, org, name):
        self.repo(org, name)
        modes = {file["path"]: "lfs" if is_large(file["size"]) else "regular" for file in request.json["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, org, name):
        objects = request.json["objects"]
        for each in objects:
            if each["oid"] not in self.objects:
                each["actions"] = {"upload": {"href": f"{request.host_url}objects/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if sha256(request.get_data()) != oid:
            abort(400)
        self.objects[oid] = request.get_data()
        return ""

    def commit(self, org, name):
        repo = self.repo(org, name)
        header, *operations = map(json.loads, request.get_data().splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            return {"error": "A commit has happened since."}, 412
        files = dict(repo.commits[-1])
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del files[value["path"]]
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repo.commits.append(files)
        return {"commitUrl": f"{request.host_url}{org}/{name}/commit/{repo.head}", "commitOid": repo.head}

    def resolve(self, org, name, revision, path):
        return self.repo(org, name).commits[int(revision) - 1][path]
