// Command doccheck prints what the public packages under a folder lack, one thing a line: a comment
// on an exported name, or an example that go test runs. Generated files are left out.
package main

import (
	"fmt"
	"go/ast"
	"go/doc"
	"go/parser"
	"go/token"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: doccheck FOLDER")
	}
	root := os.Args[1]
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if entry.Name() == "internal" || entry.Name() == "testdata" {
			return filepath.SkipDir
		}
		name, err := filepath.Rel(root, path)
		if err != nil {
			return err
		}
		return checkFolder(path, filepath.ToSlash(name))
	})
	if err != nil {
		log.Fatal(err)
	}
}

func checkFolder(folder, name string) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	positions := token.NewFileSet()
	var sources, tests []*ast.File
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".go") {
			continue
		}
		file, err := parser.ParseFile(positions, filepath.Join(folder, entry.Name()), nil, parser.ParseComments)
		switch {
		case err != nil:
			return err
		case strings.HasSuffix(entry.Name(), "_test.go"):
			tests = append(tests, file)
		case file.Name.Name != "main" && !ast.IsGenerated(file):
			sources = append(sources, file)
		}
	}
	if len(sources) == 0 {
		return nil
	}
	// Without an Output comment, go test compiles an example and never runs it.
	if !slices.ContainsFunc(doc.Examples(tests...), func(e *doc.Example) bool { return e.Output != "" }) {
		fmt.Println(name, "has no Example with an Output")
	}
	// This also takes the unexported names out of the syntax trees.
	api, err := doc.NewFromFiles(positions, sources, name)
	if err != nil {
		return err
	}
	need(name, api.Doc)
	checkDeclarations(name, api.Funcs, slices.Concat(api.Consts, api.Vars))
	for _, t := range api.Types {
		need(name+"."+t.Name, t.Doc)
		checkDeclarations(name, t.Funcs, slices.Concat(t.Consts, t.Vars))
		checkDeclarations(name+"."+t.Name, t.Methods, nil)
		checkMembers(name+"."+t.Name, t.Decl.Specs[0].(*ast.TypeSpec).Type)
	}
	return nil
}

func need(name, comment string) {
	if strings.TrimSpace(comment) == "" {
		fmt.Println(name, "has no comment")
	}
}

func checkDeclarations(owner string, functions []*doc.Func, groups []*doc.Value) {
	for _, function := range functions {
		need(owner+"."+function.Name, function.Doc)
	}
	for _, group := range groups {
		entries := list{owner: owner, above: group.Doc}
		for _, spec := range group.Decl.Specs {
			spec := spec.(*ast.ValueSpec)
			comment := spec.Doc.Text() + spec.Comment.Text()
			if len(group.Decl.Specs) == 1 {
				comment += group.Doc
			}
			entries.check(spec.Names, comment)
		}
	}
}

// checkMembers passes over an embedded field, which its own type describes.
func checkMembers(owner string, body ast.Expr) {
	var members []*ast.Field
	switch body := body.(type) {
	case *ast.StructType:
		members = body.Fields.List
	case *ast.InterfaceType:
		members = body.Methods.List
	}
	entries := list{owner: owner}
	for _, member := range members {
		entries.check(member.Names, member.Doc.Text()+member.Comment.Text())
		for _, name := range member.Names {
			checkMembers(owner+"."+name.Name, member.Type)
		}
	}
}

// A list is a run of fields, methods or values. An entry needs a comment of its own, unless the
// nearest comment above it names it.
type list struct {
	owner, above string
}

func (l *list) check(names []*ast.Ident, comment string) {
	if comment != "" {
		l.above = comment
	}
	for _, name := range names {
		if name.IsExported() && !regexp.MustCompile(`\b`+name.Name+`\b`).MatchString(l.above) {
			need(l.owner+"."+name.Name, comment)
		}
	}
}
