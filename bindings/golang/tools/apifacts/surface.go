package main

import (
	"fmt"
	"go/ast"
	"go/token"
	"go/types"
	"slices"
	"strings"
)

// surface collects one package's declarations.
type surface struct {
	declared []string
	// members holds the exported fields and methods of each type, even an unexported one.
	members map[string][]string
	// embeds holds, for each type, the types whose members it gains.
	embeds map[string][]string
}

func (s *surface) facts() []string {
	facts := slices.Clone(s.declared)
	for name := range s.members {
		if !ast.IsExported(name) {
			continue
		}
		owners := []string{name}
		for i := 0; i < len(owners); i++ {
			for _, member := range s.members[owners[i]] {
				facts = append(facts, name+"."+member)
			}
			for _, embedded := range s.embeds[owners[i]] {
				if !slices.Contains(owners, embedded) {
					owners = append(owners, embedded)
				}
			}
		}
	}
	return facts
}

func (s *surface) declare(name *ast.Ident, words ...string) {
	if name.IsExported() {
		s.declared = append(s.declared, strings.Join(strings.Fields(name.Name+" "+strings.Join(words, " ")), " "))
	}
}

func (s *surface) addMember(owner string, name *ast.Ident, description string) {
	if name.IsExported() {
		s.members[owner] = append(s.members[owner], name.Name+" "+description)
	}
}

func (s *surface) addFile(file *ast.File) {
	for _, decl := range file.Decls {
		switch decl := decl.(type) {
		case *ast.FuncDecl:
			if decl.Recv == nil {
				s.declare(decl.Name, typeParameters(decl.Type.TypeParams), spell(decl.Type))
				continue
			}
			receiver := decl.Recv.List[0].Type
			s.addMember(baseName(receiver), decl.Name, "method of "+spell(receiver)+" "+spell(decl.Type))
		case *ast.GenDecl:
			s.addGroup(decl)
		}
	}
}

func (s *surface) addGroup(group *ast.GenDecl) {
	var last *ast.ValueSpec // A constant without a value repeats the one before it.
	for position, spec := range group.Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			s.addType(spec)
		case *ast.ValueSpec:
			if group.Tok == token.VAR || spec.Values != nil {
				last = spec
			}
			for i, name := range spec.Names {
				value := ""
				if group.Tok == token.CONST {
					value = "= " + strings.ReplaceAll(spell(last.Values[i]), "iota", fmt.Sprint(position))
				}
				s.declare(name, group.Tok.String(), spell(last.Type), value)
			}
		}
	}
}

func (s *surface) addType(spec *ast.TypeSpec) {
	name, kind := spec.Name.Name, spell(spec.Type)
	// The type is listed even if all its members are promoted.
	s.members[name] = slices.Clip(s.members[name])
	switch body := spec.Type.(type) {
	case *ast.StructType:
		kind = "struct"
		s.addFields(name, "field", body.Fields)
	case *ast.InterfaceType:
		// One fact names them all, as a new method breaks every implementation.
		kind = "interface of " + strings.Join(s.addFields(name, "method", body.Methods), ", ")
	}
	if spec.Assign.IsValid() {
		kind = "= " + kind
		s.embeds[name] = append(s.embeds[name], baseName(spec.Type))
	}
	s.declare(spec.Name, "type", typeParameters(spec.TypeParams), kind)
}

// addFields returns the sorted names of the fields, exported or not.
func (s *surface) addFields(owner, kind string, fields *ast.FieldList) (names []string) {
	for _, field := range fields.List {
		description := kind + " " + spell(field.Type)
		if field.Tag != nil {
			description += " " + field.Tag.Value
		}
		for _, name := range field.Names {
			names = append(names, name.Name)
			s.addMember(owner, name, description)
		}
		if field.Names == nil {
			base := baseName(field.Type)
			names = append(names, base)
			s.embeds[owner] = append(s.embeds[owner], base)
			s.addMember(owner, ast.NewIdent(base[strings.LastIndex(base, ".")+1:]), "embedded "+description)
		}
	}
	slices.Sort(names)
	return names
}

func baseName(expr ast.Expr) string {
	name, _, _ := strings.Cut(strings.TrimPrefix(spell(expr), "*"), "[")
	return name
}

func typeParameters(list *ast.FieldList) string {
	if list == nil {
		return ""
	}
	var parts []string
	for _, field := range list.List {
		for _, name := range field.Names {
			parts = append(parts, name.Name+" "+spell(field.Type))
		}
	}
	return "[" + strings.Join(parts, ", ") + "]"
}

// spell writes an expression without the names of parameters, on which no caller depends.
func spell(expr ast.Expr) string {
	if expr == nil {
		return ""
	}
	ast.Inspect(expr, func(node ast.Node) bool {
		if function, ok := node.(*ast.FuncType); ok {
			dropNames(function.Params)
			dropNames(function.Results)
		}
		return true
	})
	return types.ExprString(expr)
}

func dropNames(list *ast.FieldList) {
	if list == nil {
		return
	}
	var unnamed []*ast.Field
	for _, field := range list.List {
		for range max(1, len(field.Names)) {
			unnamed = append(unnamed, &ast.Field{Type: field.Type})
		}
	}
	list.List = unnamed
}
