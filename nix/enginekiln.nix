# The command line tool, with its lanes, patches and recipes.
{ pkgs, python, source }:

let
  # Not nixpkgs' versions: the pinned libdeflate decides a wheel's bytes, and the rest its audit.
  pins = name:
    (builtins.fromJSON (builtins.readFile "${source}/third_party/toolchains/${name}.json")).packages;
  wheel = pin:
    let tags = builtins.match "[^-]+-[^-]+-([^-]+)-([^-]+)-([^-]+)\\.whl" pin.file;
    in pkgs.fetchPypi {
      inherit (pin) version sha256;
      pname = builtins.head (builtins.split "-" pin.file);
      format = "wheel";
      dist = builtins.elemAt tags 0;
      python = builtins.elemAt tags 0;
      abi = builtins.elemAt tags 1;
      platform = builtins.elemAt tags 2;
    };
  # pip and uv are nixpkgs', as uv's own wheel does not run on NixOS.
  terminal = builtins.filter (pin: pin.name != "pip" && pin.name != "uv") (pins "cli");
  wheels = map wheel (pins "compressor" ++ pins "libraries" ++ terminal);

  site = pkgs.runCommand "enginekiln-site" { } ''
    for wheel in ${toString wheels}; do ${python}/bin/python3 -m zipfile -e $wheel $out; done
    cp -r --no-preserve=mode ${source}/python/enginekiln $out/
    mkdir $out/enginekiln/data
    cp -r ${source}/patches ${source}/recipes ${source}/third_party $out/enginekiln/data/
  '';
in
pkgs.writeShellScriptBin "enginekiln" ''
  export PYTHONPATH=${site} ENGINEKILN_GIT=${pkgs.git}/bin/git
  exec ${python}/bin/python3 -P -m enginekiln "$@"
''
