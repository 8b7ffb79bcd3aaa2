"""Keeps a script that `tune` runs for a few steps from harming what is in remote storage.

Nothing general tells an upload from other traffic, so the clients are known by name. Through fsspec and botocore the
storage is asked what is there, and new files are written as usual. The other clients stop the script before any upload
or deletion. Imports only the standard library.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

Function = Callable[..., Any]

_FSSPEC_PATHS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("open", "pipe", "pipe_file", "touch", "rm", "rm_file"), (0,)),
    **dict.fromkeys(("put", "put_file", "copy", "cp_file"), (1,)),
    "mv": (0, 1),
}
"""For each method of a file system, the places of the arguments that it changes. Its other methods call these."""
_LOCAL = ("file", ("file", "local"))
_FSSPEC_KEYWORDS = (("path", "path1"), ("rpath", "path2"))
_S3_WRITES = ("PutObject", "CopyObject", "CreateMultipartUpload", "DeleteObject", "DeleteObjects")
_HUB_WRITES = (
    *("create_commit", "upload_folder", "upload_large_folder", "delete_repo", "delete_branch", "super_squash_history"),
    *("permanently_delete_lfs_files", "batch_bucket_files", "delete_bucket"),
)
_UPLOADERS = {
    # The module's own functions are methods that it has bound already.
    "huggingface_hub.hf_api": (*_HUB_WRITES, *(f"HfApi.{name}" for name in _HUB_WRITES)),
    "google.cloud.storage.blob": ("Blob._do_upload", "Blob.open", "Blob.compose", "Blob.rewrite", "Blob.delete"),
    "google.cloud.storage.bucket": ("Bucket.copy_blob", "Bucket.delete_blob"),
    "azure.storage.blob._blob_client": ("BlobClient.upload_blob", "BlobClient.delete_blob"),
    "s3torchconnector._s3client._s3client": ("S3Client.put_object", "S3Client.copy_object", "S3Client.delete_object"),
}
_NAMING_KEYWORDS = ("repo_id", "bucket_id", "bucket", "key", "blob_name")

_COPIERS = ("aws", "s5cmd", "s3cmd", "gsutil", "gcloud", "azcopy", "rclone", "scp", "rsync")
_COPYING = re.compile(r"cp|copy|copyto|put|r?sync|rcat|pipe")
_REMOVING = re.compile(r"rm|rb|del|delete|deletefile|remove|purge|mv|move|moveto")
_REMOTE = re.compile(r"[\w.@-]+:|:\w+[:,]")
"""A URL, a host's path, or one of rclone's remotes."""


class RemoteGuard:
    """`refuse` gets the rest of a sentence about the script, and does not return."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._own: set[str] = set()
        """The URLs where nothing was when this process first wrote. With a final slash, all under it."""

    def patches(self) -> Iterator[tuple[str, str, Callable[[Function], Function]]]:
        """Each module, a name in it, and what wraps that."""
        yield "fsspec.spec", "_Cached.__call__", self._making_file_systems
        yield "botocore.client", "BaseClient._make_api_call", self._calling_aws
        for module, names in _UPLOADERS.items():
            yield from ((module, name, self._uploader) for name in names)

    def check_command(self, words: Sequence[str]) -> None:
        if target := remote_target(words):
            self._stop(f"let {os.path.basename(words[0])} change {target}")

    def _stop(self, harm: str) -> NoReturn:
        self._refuse(
            f"was about to {harm}, so it was stopped and the remote storage is as it was; for tuning, give it an empty "
            "local output folder and turn its uploads off"
        )

    def _check(self, url: str, find: Callable[[], Sequence[str]], *, lists: bool = False) -> None:
        """`find` gives the URLs of the files that a change to this one could reach, and if it `lists`, of all below."""
        if self._is_own(f"{url}/" if lists else url):
            return
        try:
            found = find()
        except FileNotFoundError:
            found = []
        except Exception as error:  # as where the script may write but not read
            self._stop(f"change {url}, which could not be looked up ({type(error).__name__})")
        if earlier := next((each for each in found if not self._is_own(each)), None):
            self._stop(f"change {earlier if earlier == url else f'{url}, and so {earlier}'}, which was there before")
        self._own.update([url, f"{url}/"] if lists else [] if url.endswith("/") else [url])

    def _is_own(self, url: str) -> bool:
        return url in self._own or any(url[: slash.end()] in self._own for slash in re.finditer("/", url))

    def _making_file_systems(self, make: Function) -> Function:
        """On each instance, because that is where an asynchronous file system puts its blocking methods."""

        @functools.wraps(make)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            system = make(*args, **kwargs)
            own = vars(system)  # a caching one shows its class's, and writes through another file system
            if isinstance(own, dict) and system.protocol not in _LOCAL and "_ddpsim_guarded" not in own:
                methods = {name: self._changing(system, name, getattr(system, name)) for name in _FSSPEC_PATHS}
                own.update(methods, _ddpsim_guarded=True)
            return system

        return guarded

    def _changing(self, system: Any, name: str, method: Function) -> Function:
        def files_at(path: str) -> list[str]:
            matches = system.glob(path) if re.search(r"[*?[]", path) else []
            return [system.unstrip_protocol(file) for each in (path, *matches) for file in system.find(each)]

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            for place in () if name == "open" and _only_reads(args, kwargs) else _FSSPEC_PATHS[name]:
                named = (kwargs[key] for key in _FSSPEC_KEYWORDS[place] if key in kwargs)
                given: Any = args[place] if place < len(args) else next(named, [])
                for path in map(system._strip_protocol, [given] if isinstance(given, str | os.PathLike) else given):
                    self._check(system.unstrip_protocol(path), functools.partial(files_at, path), lists=True)
            return method(*args, **kwargs)

        return guarded

    def _calling_aws(self, call: Function) -> Function:
        def objects_at(client: Any, bucket: str, key: str) -> list[str]:
            try:
                call(client, "HeadObject", {"Bucket": bucket, "Key": key})
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                    return []
                raise
            return [f"s3://{bucket}/{key}"]

        @functools.wraps(call)
        def guarded(client: Any, operation_name: str, api_params: dict[str, Any]) -> Any:
            if operation_name in _S3_WRITES and (bucket := api_params.get("Bucket")):
                for each in api_params.get("Delete", {}).get("Objects", [api_params]):
                    key = each.get("Key", "")
                    self._check(f"s3://{bucket}/{key}", functools.partial(objects_at, client, bucket, key))
            return call(client, operation_name, api_params)

        return guarded

    def _uploader(self, upload: Function) -> Function:
        @functools.wraps(upload)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if upload.__name__ == "open" and _only_reads(args, kwargs):
                return upload(*args, **kwargs)
            blob = [name for owner in args[:1] for key in ("name", "blob_name") if (name := getattr(owner, key, None))]
            names = blob or [each for each in (*args, *map(kwargs.get, _NAMING_KEYWORDS)) if isinstance(each, str)]
            self._stop(f"call {upload.__qualname__} on {' '.join(names[:2])[:200] or 'remote storage'}")

        return guarded


def _only_reads(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For a call of `open` whose mode comes second."""
    return set(kwargs.get("mode", (*args[1:], "r")[0])) <= set("rbt")


def remote_target(words: Sequence[str]) -> str | None:
    """What this command would change in remote storage, if it is known to. Downloads and listings change nothing."""
    program, *rest = words or [""]
    program = os.path.basename(program)
    # An option's value is no operand, and nor is the 2 of `2>log`.
    operands = [
        word
        for before, word in zip(words, rest, strict=False)
        if not (word.startswith("-") or word.isdecimal() or re.fullmatch(r"--[\w-]*endpoint[\w-]*", before))
        and (_REMOTE.match(word) or not before.startswith("-") or "=" in before)
    ]
    if program in ("hf", "huggingface-cli") and any(re.match("upload|delete", word) for word in operands[:2]):
        return " ".join(operands)
    if program not in _COPIERS:
        return None
    if "s3api" in rest and any(re.match("(put|copy|delete)-object", word) for word in rest):
        return " ".join(rest)
    if any(map(_REMOVING.fullmatch, rest)) or "--remove-source-files" in rest:
        return next(filter(_REMOTE.match, reversed(operands)), None)
    copies = program in ("scp", "rsync") or any(map(_COPYING.fullmatch, rest))
    return operands[-1] if copies and operands and _REMOTE.match(operands[-1]) else None
