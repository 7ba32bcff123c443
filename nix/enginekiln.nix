# The command line tool, with its lanes and patches.
{ pkgs, python, source }:

let
  # Not nixpkgs' libdeflate: the pinned one decides a wheel's bytes.
  lock = builtins.fromJSON (builtins.readFile "${source}/third_party/toolchains/compressor.json");
  pin = builtins.head lock.packages;
  tags = builtins.match "[^-]+-[^-]+-([^-]+)-([^-]+)-([^-]+)\\.whl" pin.file;
  compressor = pkgs.fetchPypi {
    inherit (pin) version sha256;
    pname = pin.name;
    format = "wheel";
    dist = builtins.elemAt tags 0;
    python = builtins.elemAt tags 0;
    abi = builtins.elemAt tags 1;
    platform = builtins.elemAt tags 2;
  };

  site = pkgs.runCommand "enginekiln-site" { } ''
    ${python}/bin/python3 -m zipfile -e ${compressor} $out
    cp -r --no-preserve=mode ${source}/python/enginekiln $out/
    mkdir $out/enginekiln/data
    cp -r ${source}/patches ${source}/third_party $out/enginekiln/data/
  '';
in
pkgs.writeShellScriptBin "enginekiln" ''
  export PYTHONPATH=${site} ENGINEKILN_GIT=${pkgs.git}/bin/git
  exec ${python}/bin/python3 -P -m enginekiln "$@"
''
