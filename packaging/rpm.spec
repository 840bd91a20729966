Name: containerd-shim-rust
Version: @VERSION@
Release: 1
Summary: containerd shim that creates containers itself
License: Apache-2.0
AutoReqProv: no

# The binaries are static and finished.
%define __os_install_post %{nil}
%define _build_id_links none

%description
The runtime io.containerd.rust.v2, and the command rust-shimctl.
Installing it changes no configuration: run "rust-shimctl install".

%install
mkdir -p %{buildroot}
cp -r %{prefix_tree} %{buildroot}/usr
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%preun -f %{before_removal}

%files
/usr/bin/*
%doc /usr/share/doc/containerd-shim-rust
/usr/share/man/man8/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
