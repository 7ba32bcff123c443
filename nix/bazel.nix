# The project's own pinned Bazel. nixpkgs patches its Bazel, which gives other cache keys.
{ pkgs, python, source }:

let
  launcher = pkgs.writeShellScriptBin "bazel" ''
    folder=$PWD
    while [ -n "$folder" ] && [ ! -f "$folder/tools/bazel" ]; do folder=''${folder%/*}; done
    exec ${python}/bin/python3 "''${folder:-${source}}/tools/bazel" "$@"
  '';

  # The pinned tools need the loader in /lib64, and actions need /bin/bash. NixOS has neither.
  inFhs = pkgs.buildFHSEnv {
    name = "bazel";
    targetPkgs = packages: [ packages.git packages.zlib ];
    runScript = "${launcher}/bin/bazel";
    # Bazel's server outlives the command that starts it.
    dieWithParent = false;
  };
in
pkgs.writeShellScriptBin "bazel" ''
  if [ -e /etc/NIXOS ]; then exec ${inFhs}/bin/bazel "$@"; fi
  exec ${launcher}/bin/bazel "$@"
''
