# Stands in for nixpkgs where it cannot be reached, so that the real flake's wiring runs. It has
# only what that flake uses, made from the programs that the test names in programs.json.
{
  outputs = { self }:
    let
      system = "x86_64-linux";
      given = builtins.fromJSON (builtins.readFile ./programs.json);
      build = name: script: attributes: derivation (attributes // {
        inherit name system;
        builder = "/bin/bash";
        # Without the exit, bash becomes the last command, and Nix kills it as it closes its output.
        args = [ "-euc" "${script}\nexit 0" ];
        PATH = "/usr/bin:/bin";
      });
      writeShellScriptBin = name: text: build name ''
        mkdir -p $out/bin
        printf '#!/bin/bash\n%s' "$text" > $out/bin/$name
        chmod +x $out/bin/$name
      '' { inherit text; };
      program = name: writeShellScriptBin name ''exec "${given.${name}}" "$@"'';
    in
    {
      legacyPackages.${system} = {
        inherit writeShellScriptBin;
        runCommand = name: attributes: script: build name script attributes;
        mkShellNoCC = { packages }: build "shell" "touch $out" {
          outputs = [ "out" ];
          stdenv = build "stdenv" ''mkdir $out; echo "export PATH=$bins" > $out/setup'' {
            bins = builtins.concatStringsSep ":" (map (package: "${package}/bin") packages);
          };
        };
        fetchPypi = { pname, version, format, dist, python, abi, platform, sha256 }:
          builtins.fetchurl {
            url = "file://${given.wheels}/${pname}-${version}-${python}-${abi}-${platform}.whl";
            inherit sha256;
          };
        buildFHSEnv = { name, ... }: writeShellScriptBin name "exit 1";
        python3.withPackages = _: program "python3";
        git = program "git";
        bazel-buildtools = program "buildifier";
        clang-tools = program "clang-format";
        mypy = program "mypy";
        ruff = program "ruff";
      };
    };
}
