"""A federation's folder: what the server keeps in `server/`, and a bundle a site in `sites/`."""

import hashlib
import hmac
import json
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import tomli_w
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fedmeadow.common.errors import InputError, suggest
from fedmeadow.common.site_names import check_name
from fedmeadow.common.storage import Format, write_bytes, write_text
from fedmeadow.common.text_file import read_text
from fedmeadow.deployment.certificates import issue, supernode_keys

DIRECT_PORT, SUPERLINK_PORT = 9092, 8000
# Every certificate also serves on the server's own machine, and inside the shipped compose file.
_OWN_HOSTS = ("localhost", "127.0.0.1", "superlink", "proxy")
_MEMBERS, _SITE, _AUTHORITY = "sites.json", "site.json", "ca.crt"
_FORMAT = Format("credentials file", 1)


class Member(BaseModel, frozen=True):
    token_digest: str
    public_key: str


class Members(BaseModel):
    format: int = _FORMAT.version
    host: str
    sites: dict[str, Member] = {}


class _Site(BaseModel, frozen=True):
    format: int = _FORMAT.version
    name: str
    host: str
    token: str


@dataclass(frozen=True)
class Bundle:
    name: str
    address: str
    token: str
    authority: bytes

    @classmethod
    def open(cls, folder: Path) -> Self:
        site = _read(_Site, folder / _SITE)
        host = f"[{site.host}]" if ":" in site.host else site.host
        authority = read_text(folder / _AUTHORITY).encode()
        return cls(site.name, f"{host}:{DIRECT_PORT}", site.token, authority)


class ServerCredentials:
    def __init__(self, folder: Path) -> None:
        """`folder` is a federation's, or its `server` folder."""
        self.folder = folder / "server" if (folder / "server").is_dir() else folder
        self._known: tuple[tuple[int, int], Members] | None = None
        self.members()
        self.certificate = read_text(self.folder / "server.pem").encode()
        self.private_key = read_text(self.folder / "server.key").encode()

    def members(self) -> Members:
        """As they are now, so that adding and revoking need no restart."""
        file = self.folder / _MEMBERS
        stamp = ((status := file.stat()).st_ino, status.st_mtime_ns) if file.exists() else (0, 0)
        if self._known is None or self._known[0] != stamp:
            self._known = stamp, _read(Members, file)
        return self._known[1]

    def admits(self, name: str, token: str) -> bool:
        try:
            member = self.members().sites.get(name)
        except InputError:
            return False
        return member is not None and hmac.compare_digest(member.token_digest, _digest(token))


def create_federation(folder: Path, hosts: Sequence[str], sites: Sequence[str]) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. A federation needs a new folder.")
    _check_new(sites, [])
    authority, certificate, key = issue([*hosts, *_OWN_HOSTS])
    server = folder / "server"
    server.mkdir(parents=True, mode=0o700)
    write_bytes(server / _AUTHORITY, authority)
    write_bytes(server / "server.pem", certificate)
    write_bytes(server / "server.key", key, private=True)
    write_text(server / _MEMBERS, Members(host=hosts[0]).model_dump_json(indent=2))
    link = {
        "address": f"127.0.0.1:{SUPERLINK_PORT}",
        "root-certificates": str((server / _AUTHORITY).resolve()),
    }
    connections = {"superlink": {"default": "federation", "federation": link}}
    write_text(folder / "flower" / "config.toml", tomli_w.dumps(connections))
    add_sites(folder, sites)


def add_sites(folder: Path, names: Sequence[str]) -> None:
    server = ServerCredentials(folder).folder
    with FileLock(server / ".lock"):
        members = _read(Members, server / _MEMBERS)
        _check_new(names, list(members.sites))
        for name in names:
            bundle, token = server.parent / "sites" / name, secrets.token_urlsafe(32)
            bundle.mkdir(parents=True, exist_ok=True, mode=0o700)
            private, public = supernode_keys()
            site = _Site(name=name, host=members.host, token=token)
            write_bytes(bundle / _SITE, site.model_dump_json(indent=2).encode(), private=True)
            write_bytes(bundle / "supernode.key", private, private=True)
            shutil.copy(server / _AUTHORITY, bundle)
            members.sites[name] = Member(token_digest=_digest(token), public_key=public.decode())
        write_text(server / _MEMBERS, members.model_dump_json(indent=2))


def revoke_site(folder: Path, name: str) -> None:
    server = ServerCredentials(folder).folder
    with FileLock(server / ".lock"):
        members = _read(Members, server / _MEMBERS)
        if members.sites.pop(name, None) is None:
            raise InputError(f"{folder} has no site '{name}'. {suggest(name, members.sites)}")
        write_text(server / _MEMBERS, members.model_dump_json(indent=2))


def _check_new(names: Sequence[str], existing: list[str]) -> None:
    taken = {name.casefold() for name in existing}  # some file systems ignore case
    for name in names:
        if check_name(name).casefold() in taken:
            raise InputError(f"There is a site '{name}' already. For new keys, revoke it first.")
        taken.add(name.casefold())


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


T = TypeVar("T", bound=BaseModel)


def _read(kind: type[T], file: Path) -> T:
    if not file.is_file():
        raise InputError(f"{file} does not exist. `fedmeadow federation create` makes it.")
    try:
        stored = json.loads(read_text(file))
        _FORMAT.check_version(file, stored.get("format"))
        return kind.model_validate(stored)
    except (AttributeError, json.JSONDecodeError, ValidationError):
        raise InputError(f"{file} is damaged.") from None
